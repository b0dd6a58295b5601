// A block for each row. The second pass over a row finds it in the cache, and each thread
// reads back only what it wrote itself.

extern "C" __global__ void rms_norm(Rows<T> x, Rows<T> gain, Rows<T> delta, Rows<T> output,
                                    Rows<T> total, float eps) {
  i64 row = blockIdx.x;
  float squares = 0;
  PIECES(c, x.columns) {
    Piece<T> values = load(x[row] + c);
    if (delta.data) {
      Piece<T> change = load(delta[row] + c);
      EACH values[e] = values[e] + change[e];
      store(total[row] + c, values);
    }
    EACH squares += values[e] * values[e];
  }
  float factor = rsqrtf(across_block(squares, Sum()) / x.columns + eps);
  const T* stream = delta.data ? total[row] : x[row];
  PIECES(c, x.columns) {
    Piece<T> values = load(stream + c), gains = load(gain.data + c);
    EACH values[e] = values[e] * factor * gains[e];
    store(output[row] + c, values);
  }
}

extern "C" __global__ void rms_norm_backward(Rows<T> grad, Rows<T> x, Rows<T> gain,
                                             Rows<T> carried, Rows<T> dx, float eps) {
  i64 row = blockIdx.x;
  float squares = 0, along = 0;
  PIECES(c, x.columns) {
    Piece<T> grads = load(grad[row] + c), values = load(x[row] + c), gains = load(gain.data + c);
    EACH {
      squares += values[e] * values[e];
      along += grads[e] * gains[e] * values[e];
    }
  }
  float mean_square = across_block(squares, Sum()) / x.columns + eps;
  float factor = rsqrtf(mean_square), pull = across_block(along, Sum()) / x.columns / mean_square;
  PIECES(c, x.columns) {
    Piece<T> grads = load(grad[row] + c), values = load(x[row] + c), gains = load(gain.data + c);
    Piece<T> result = carried.data ? load(carried[row] + c) : Piece<T>{};
    EACH result[e] = result[e] + factor * (grads[e] * gains[e] - values[e] * pull);
    store(dx[row] + c, result);
  }
}
