// Translates between our attention op and cuDNN's. All of it is device data, so a captured
// graph serves any lengths.

// cuDNN wants each operand's sequence starts in elements, and one more entry for the end.
// The table has the query lengths, the key lengths, then a row of starts for each operand:
// three that follow the queries, and four that follow the keys. A block for each operand.
struct Strides { i64 of[7]; };

extern "C" __global__ void build_seq_table(Rows<int> seq_offsets, Rows<i64> table, const __grid_constant__ Strides strides) {
  int operand = blockIdx.x;
  bool by_key = operand >= 3;
  for (int i = threadIdx.x; i < seq_offsets.rows; i += blockDim.x) {
    Seq seq = *(Seq*)seq_offsets[i];
    i64 first = by_key ? seq.first_key : seq.first_query;
    int length = by_key ? seq.keys : seq.queries;
    i64* starts = table[2 + operand];
    starts[i] = first * strides.of[operand];
    if (i == seq_offsets.rows - 1) starts[i + 1] = (first + length) * strides.of[operand];
    if (operand == 0 || operand == 3) ((int*)table[by_key])[i] = length;
  }
}

// cuDNN keeps the log-sum-exp as (sequences, heads, max_seqlen); the op, as (queries, heads).
// A block for each head of each sequence.
extern "C" __global__ void move_statistics(Rows<int> seq_offsets, Rows<float> packed, float* padded,
                                           i64 max_seqlen, i64 to_padded) {
  int heads = packed.columns, head = blockIdx.x % heads;
  Seq seq = *(Seq*)seq_offsets[blockIdx.x / heads];
  float* stats = padded + blockIdx.x * max_seqlen;
  for (int i = threadIdx.x; i < max_seqlen; i += blockDim.x) {
    if (to_padded) stats[i] = i < seq.queries ? packed[seq.first_query + i][head] : 0.0f;
    else if (i < seq.queries) packed[seq.first_query + i][head] = stats[i];
  }
}
