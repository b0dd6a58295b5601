// RMSNorm, with a block for each head of each row; most norms have one head. The second pass finds
// the row in the cache, and each thread reads back only what it wrote itself.

template <typename E> __device__ E* head_of(Rows<E> x, i64 width) {
  i64 heads = x.columns / width;
  return x.data ? x[blockIdx.x / heads] + blockIdx.x % heads * width : nullptr;
}

extern "C" __global__ void rms_norm(Rows<T> x, Rows<T> gain, Rows<T> delta, Rows<T> output,
                                    Rows<T> total, float eps, float offset) {
  i64 width = gain.columns;
  T *source = head_of(x, width), *deltas = head_of(delta, width);
  T *residual = deltas ? head_of(total, width) : source, *target = head_of(output, width);
  float squares = 0;
  EACH_VEC(c, width) {
    Vec<T> values = load(source + c);
    if (deltas) {
      Vec<T> addend = load(deltas + c);
      EACH values[e] = values[e] + addend[e];
      store(residual + c, values);
    }
    EACH squares += values[e] * values[e];
  }
  float factor = rsqrtf(across_block(squares, Sum()) / width + eps);
  EACH_VEC(c, width) {
    Vec<T> values = load(residual + c), gains = load(gain.data + c);
    EACH values[e] = values[e] * factor * (gains[e] + offset);
    store(target + c, values);
  }
}

extern "C" __global__ void rms_norm_backward(Rows<T> grad, Rows<T> x, Rows<T> gain,
                                             Rows<T> grad_residual, Rows<T> dx, float eps, float offset) {
  i64 width = gain.columns;
  T *grad_out = head_of(grad, width), *source = head_of(x, width);
  T *grad_in = head_of(grad_residual, width), *target = head_of(dx, width);
  float squares = 0, dot = 0;
  EACH_VEC(c, width) {
    Vec<T> grads = load(grad_out + c), values = load(source + c), gains = load(gain.data + c);
    EACH {
      squares += values[e] * values[e];
      dot += grads[e] * (gains[e] + offset) * values[e];
    }
  }
  float mean_square = across_block(squares, Sum()) / width + eps;
  float factor = rsqrtf(mean_square), pull = across_block(dot, Sum()) / width / mean_square;
  EACH_VEC(c, width) {
    Vec<T> grads = load(grad_out + c), values = load(source + c), gains = load(gain.data + c);
    Vec<T> result = grad_in ? load(grad_in + c) : Vec<T>{};
    EACH result[e] = result[e] + factor * (grads[e] * (gains[e] + offset) - values[e] * pull);
    store(target + c, result);
  }
}
