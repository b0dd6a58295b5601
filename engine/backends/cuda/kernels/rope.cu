// A block for each token. A thread turns N pairs: a piece of the first half of what turns in a head,
// with the same piece of the second. A sign of -1 turns them back. The rest of a head is copied.
extern "C" __global__ void rope(Rows<T> x, Rows<float> cosines, Rows<float> sines, Rows<T> output,
                                i64 head_size, float sign) {
  i64 row = blockIdx.x;
  int half = cosines.columns, size = head_size, rest = size - 2 * half, heads = (int)x.columns / size;
  PIECES(pair, heads * half) {
    int angle = (int)pair % half, first = (int)pair / half * size + angle;
    Piece<float> c = load(cosines[row] + angle), s = load(sines[row] + angle);
    Piece<T> a = load(x[row] + first), b = load(x[row] + first + half), turned_a, turned_b;
    EACH {
      turned_a[e] = a[e] * c[e] - b[e] * sign * s[e];
      turned_b[e] = b[e] * c[e] + a[e] * sign * s[e];
    }
    store(output[row] + first, turned_a);
    store(output[row] + first + half, turned_b);
  }
  PIECES(i, heads * rest) {
    int column = (int)i / rest * size + 2 * half + (int)i % rest;
    store(output[row] + column, load(x[row] + column));
  }
}
