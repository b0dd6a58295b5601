// A block for each token. A thread turns N pairs: a piece of a head's first half with the
// same piece of its second. A sign of -1 turns them back.
extern "C" __global__ void rope(Rows<T> x, Rows<float> cosines, Rows<float> sines, Rows<T> output,
                                float sign) {
  i64 row = blockIdx.x;
  int half = cosines.columns;
  PIECES(pair, x.columns / 2) {
    int angle = (int)pair % half, first = 2 * (pair - angle) + angle;
    Piece<float> c = load(cosines[row] + angle), s = load(sines[row] + angle);
    Piece<T> a = load(x[row] + first), b = load(x[row] + first + half), turned_a, turned_b;
    EACH {
      turned_a[e] = a[e] * c[e] - b[e] * sign * s[e];
      turned_b[e] = b[e] * c[e] + a[e] * sign * s[e];
    }
    store(output[row] + first, turned_a);
    store(output[row] + first + half, turned_b);
  }
}
