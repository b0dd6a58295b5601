// A block for each head of each row; most norms have one head. The second pass over it finds it
// in the cache, and each thread reads back only what it wrote itself.

template <typename E> __device__ E* head_of(Rows<E> x, i64 width) {
  i64 heads = x.columns / width;
  return x.data ? x[blockIdx.x / heads] + blockIdx.x % heads * width : nullptr;
}

extern "C" __global__ void rms_norm(Rows<T> x, Rows<T> gain, Rows<T> delta, Rows<T> output,
                                    Rows<T> total, float eps, float offset) {
  i64 width = gain.columns;
  T *source = head_of(x, width), *changes = head_of(delta, width);
  T *stream = changes ? head_of(total, width) : source, *target = head_of(output, width);
  float squares = 0;
  PIECES(c, width) {
    Piece<T> values = load(source + c);
    if (changes) {
      Piece<T> change = load(changes + c);
      EACH values[e] = values[e] + change[e];
      store(stream + c, values);
    }
    EACH squares += values[e] * values[e];
  }
  float factor = rsqrtf(across_block(squares, Sum()) / width + eps);
  PIECES(c, width) {
    Piece<T> values = load(stream + c), gains = load(gain.data + c);
    EACH values[e] = values[e] * factor * (gains[e] + offset);
    store(target + c, values);
  }
}

extern "C" __global__ void rms_norm_backward(Rows<T> grad, Rows<T> x, Rows<T> gain,
                                             Rows<T> carried, Rows<T> dx, float eps, float offset) {
  i64 width = gain.columns;
  T *later = head_of(grad, width), *source = head_of(x, width);
  T *earlier = head_of(carried, width), *target = head_of(dx, width);
  float squares = 0, along = 0;
  PIECES(c, width) {
    Piece<T> grads = load(later + c), values = load(source + c), gains = load(gain.data + c);
    EACH {
      squares += values[e] * values[e];
      along += grads[e] * (gains[e] + offset) * values[e];
    }
  }
  float mean_square = across_block(squares, Sum()) / width + eps;
  float factor = rsqrtf(mean_square), pull = across_block(along, Sum()) / width / mean_square;
  PIECES(c, width) {
    Piece<T> grads = load(later + c), values = load(source + c), gains = load(gain.data + c);
    Piece<T> result = earlier ? load(earlier + c) : Piece<T>{};
    EACH result[e] = result[e] + factor * (grads[e] * (gains[e] + offset) - values[e] * pull);
    store(target + c, result);
  }
}
