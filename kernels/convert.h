/* Between floats and the stored formats, for reading and writing state. Rounds as the update does. */
#ifndef KERNELS_CONVERT_H
#define KERNELS_CONVERT_H

#include "kernels/spans.h"

void convert_to_floats(const void *values, engine_dtype dtype, int64_t count, float *floats);
void convert_from_floats(const float *floats, int64_t count, void *values, engine_dtype dtype);
void convert_read_master(const weight_span *weights, int64_t count, float *floats);
void convert_write_master(const weight_span *weights, int64_t count, const float *floats);

#endif
