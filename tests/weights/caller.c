/* Loads a checkpoint through the C ABI, and prints one call's result. */
#include <stdio.h>

#include "loadable.h"

int main(int count, char** words) {
  int64_t tokens[] = {3, 1}, shape[] = {2, 8};
  float values[2][8];
  DLTensor in = {tokens, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape, NULL, 0};
  DLTensor out = {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0};
  aot_call call = {.size = sizeof call};
  if (loadable_encode(&in, &out, &call) != AOT_RUNTIME_ERROR) return 1;
  for (int at = 1; at < count; ++at) {
    if (loadable_load_weights(words[at], NULL, &call.weights) ||
        loadable_encode(&in, &out, &call)) {
      puts("refused");
    } else {
      printf("%.9g\n", values[1][7]);
    }
    loadable_free_weights(call.weights);
  }
  return 0;
}
