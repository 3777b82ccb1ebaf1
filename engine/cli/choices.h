/* Which changes to a job's settings make a model fit, and how large a model they would allow. */
#ifndef CLI_CHOICES_H
#define CLI_CHOICES_H

#include "job.h"

/* An array of the settings worth knowing that fit, the least costly first: `set`, `device_bytes`, `host_bytes` and
 * `largest_parameters`. `largest` gets `parameters` and `set` for the largest model that any settings allow, or null.
 */
json_t *choices_that_fit(const planned_job *job, const model_shapes *model, json_t **largest);

#endif
