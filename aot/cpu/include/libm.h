// The C library's functions that kernels call lane by lane. <math.h> would cost each file more
// than its own code does.
#pragma once

#define AOT_LIBM_UNARY(name)     \
  float name##f(float) noexcept; \
  double name(double) noexcept;
#define AOT_LIBM_BINARY(name)           \
  float name##f(float, float) noexcept; \
  double name(double, double) noexcept;

extern "C" {
AOT_LIBM_UNARY(log)
AOT_LIBM_UNARY(log2)
AOT_LIBM_UNARY(log10)
AOT_LIBM_UNARY(log1p)
AOT_LIBM_UNARY(sin)
AOT_LIBM_UNARY(cos)
AOT_LIBM_UNARY(tan)
AOT_LIBM_UNARY(asinh)
AOT_LIBM_UNARY(acosh)
AOT_LIBM_UNARY(sinh)
AOT_LIBM_UNARY(cosh)
AOT_LIBM_UNARY(erfc)
AOT_LIBM_BINARY(atan2)
AOT_LIBM_BINARY(fmod)
AOT_LIBM_BINARY(hypot)
AOT_LIBM_BINARY(pow)
float lgammaf_r(float, int*) noexcept;
double lgamma_r(double, int*) noexcept;
}

// The plain ones write the sign to a global variable, which threads would race for.
static inline float unsigned_lgammaf(float x) {
  int sign;
  return lgammaf_r(x, &sign);
}
static inline double unsigned_lgamma(double x) {
  int sign;
  return lgamma_r(x, &sign);
}
