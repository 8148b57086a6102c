// Calls RMSNorm through the C ABI, and shows what a mistake gives.
#include <stdio.h>
#include <stdlib.h>

#include "treadle/treadle.h"

static treadle_tensor Matrix(float* data, int64_t rows, int64_t columns) {
  const treadle_tensor matrix = {.struct_size = sizeof(treadle_tensor),
                                 .data = data,
                                 .dtype = TREADLE_FLOAT32,
                                 .rank = 2,
                                 .device_type = TREADLE_DEVICE_CPU,
                                 .shape = {rows, columns},
                                 .strides = {columns, 1}};
  return matrix;
}

static treadle_status Normalise(treadle_tensor x, treadle_tensor out) {
  treadle_rms_norm_args args = TREADLE_INIT(treadle_rms_norm_args);
  args.x = &x;
  args.out = &out;
  args.eps = 1e-6;  // In C every member starts at zero.

  treadle_context context = TREADLE_INIT(treadle_context);
  size_t size = 0;
  treadle_status status =
      treadle_rms_norm_workspace_size(&context, &args, &size);
  if (status != TREADLE_OK) return status;
  context.workspace = size > 0 ? malloc(size) : NULL;
  context.workspace_size = context.workspace != NULL ? size : 0;
  status = treadle_rms_norm(&context, &args);
  free(context.workspace);
  return status;
}

int main(void) {
  float x[] = {1, 7, -2, 2};
  float y[4];
  if (Normalise(Matrix(x, 2, 2), Matrix(y, 2, 2)) != TREADLE_OK) {
    fprintf(stderr, "%s\n", treadle_last_error());
    return EXIT_FAILURE;
  }
  printf("%.3f %.3f %.3f %.3f\n", y[0], y[1], y[2], y[3]);

  if (Normalise(Matrix(x, 2, 2), Matrix(y, 1, 4)) != TREADLE_OK) {
    printf("refused: %s\n", treadle_last_error());
  }
  return EXIT_SUCCESS;
}
