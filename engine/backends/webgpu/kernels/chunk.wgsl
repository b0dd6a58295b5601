// A row of a recurrent op's table of chunks.

struct Chunk { first: i32, stop: i32, before: i32, after: i32 }  // the last two are rows of states, or -1

fn chunk_at(n: i32) -> Chunk { return Chunk(chunks(n, 0), chunks(n, 0) + chunks(n, 1), chunks(n, 2), chunks(n, 3)); }
