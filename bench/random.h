/* Random numbers as a pure function of a key, so that every rank can draw any of them in any order. */
#ifndef BENCH_RANDOM_H
#define BENCH_RANDOM_H

#include <math.h>
#include <stdint.h>

/* The SplitMix64 output function. */
static inline uint64_t random_mix(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31);
}

/* The index-th draw of a key: 64 random bits, fit to be a key themselves. */
static inline uint64_t random_derive(uint64_t key, uint64_t index)
{
    return random_mix(random_mix(key) + (index + 1) * 0x9e3779b97f4a7c15U);
}

/* In (0, 1]. */
static inline double random_uniform(uint64_t bits)
{
    return (double)((bits >> 11) + 1) * 0x1p-53;
}

static inline double random_normal(uint64_t bits)
{
    return sqrt(-2 * log(random_uniform(bits))) * cos(2 * M_PI * random_uniform(random_derive(bits, 0)));
}

#endif
