// Copies the table's rows at `index` to the output. There is a block for each index.
extern "C" __global__ void gather(Rows<T> output, Rows<T> table, Rows<int> index) {
  const T* source = table[index.data[blockIdx.x]];
  EACH_VEC(c, output.columns) store(output[blockIdx.x] + c, load(source + c));
}
