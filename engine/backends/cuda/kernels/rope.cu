// RoPE, with a block for each token. A thread rotates N pairs: a vector from the first half of a head's
// rotary dimensions with one from the second. A sign of -1 inverts it. The other dimensions are copied.
extern "C" __global__ void rope(Rows<T> x, Rows<float> cosines, Rows<float> sines, Rows<T> output,
                                i64 head_dim, float sign) {
  i64 row = blockIdx.x;
  int half = cosines.columns, size = head_dim, rest = size - 2 * half, heads = (int)x.columns / size;
  EACH_VEC(pair, heads * half) {
    int angle = (int)pair % half, first = (int)pair / half * size + angle;
    Vec<float> c = load(cosines[row] + angle), s = load(sines[row] + angle);
    Vec<T> a = load(x[row] + first), b = load(x[row] + first + half), turned_a, turned_b;
    EACH {
      turned_a[e] = a[e] * c[e] - b[e] * sign * s[e];
      turned_b[e] = b[e] * c[e] + a[e] * sign * s[e];
    }
    store(output[row] + first, turned_a);
    store(output[row] + first + half, turned_b);
  }
  EACH_VEC(i, heads * rest) {
    int column = (int)i / rest * size + 2 * half + (int)i % rest;
    store(output[row] + column, load(x[row] + column));
  }
}
