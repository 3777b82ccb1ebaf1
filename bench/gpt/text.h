/* The training text, as bytes or as a tokenizer's ids, and the sequences that are drawn from it. */
#ifndef GPT_TEXT_H
#define GPT_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *name;
    const uint8_t *tokens;
    size_t size; /* in tokens, at least 2 */
    size_t token_bytes, vocabulary;
    void *mapping;
    size_t mapped_bytes;
} text_t;

/* Each byte is a token. With no path, the embedded text. Call text_close whether or not this succeeds. */
bool text_open(const char *path, text_t *text);
/* The same for a token file, which docs/gpt.md describes. */
bool text_open_tokens(const char *path, text_t *text);
void text_close(text_t *text);

static inline bool text_is_bytes(const text_t *text)
{
    return text->token_bytes == 1;
}

uint64_t text_hash(const text_t *text);

/* Sequences [first, first + count) of a step's global batch, and for each token the one that follows it. They depend
 * on nothing else, so any split over ranks and micro-batches trains on the same batch. length < text->size. */
void text_draw(const text_t *text, uint64_t seed, int64_t step, size_t first, size_t count, size_t length,
               uint32_t *tokens, uint32_t *targets);

#endif
