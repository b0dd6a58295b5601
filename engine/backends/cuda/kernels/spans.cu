// Translates between our attention op and cuDNN's. All of it is device data, so a captured
// graph serves any lengths.

// cuDNN wants each operand's sequence starts in elements, and one more entry for the end.
// The table has the query lengths, the key lengths, then a row of starts for each operand:
// three that follow the queries, and four that follow the keys. A block for each operand.
struct Strides { i64 of[7]; };

extern "C" __global__ void describe_spans(Rows<int> spans, Rows<i64> table, const __grid_constant__ Strides strides) {
  int operand = blockIdx.x;
  bool by_key = operand >= 3;
  for (int i = threadIdx.x; i < spans.rows; i += blockDim.x) {
    Span span = *(Span*)spans[i];
    i64 first = by_key ? span.first_key : span.first_query;
    int length = by_key ? span.keys : span.queries;
    i64* starts = table[2 + operand];
    starts[i] = first * strides.of[operand];
    if (i == spans.rows - 1) starts[i + 1] = (first + length) * strides.of[operand];
    if (operand == 0 || operand == 3) ((int*)table[by_key])[i] = length;
  }
}

// cuDNN keeps the log-sum-exp as (spans, heads, longest); the op, as (queries, heads).
// A block for each head of each span.
extern "C" __global__ void move_statistics(Rows<int> spans, Rows<float> packed, float* padded,
                                           i64 longest, i64 to_padded) {
  int heads = packed.columns, head = blockIdx.x % heads;
  Span span = *(Span*)spans[blockIdx.x / heads];
  float* theirs = padded + blockIdx.x * longest;
  for (int i = threadIdx.x; i < longest; i += blockDim.x) {
    if (to_padded) theirs[i] = i < span.queries ? packed[span.first_query + i][head] : 0.0f;
    else if (i < span.queries) packed[span.first_query + i][head] = theirs[i];
  }
}
