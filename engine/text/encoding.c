#include "engine/text/encoding.h"

#include "internal/allocate.h"

#include <string.h>

typedef enum { UTF8, UTF16_LITTLE, UTF16_BIG } encoding;

/* Without a byte order mark, UTF-16 shows in the zero half of its first character, which is ASCII. */
static encoding detect(const unsigned char *bytes, size_t byte_count)
{
    if (byte_count < 2)
        return UTF8;
    if ((bytes[0] == 0xFF && bytes[1] == 0xFE) || (bytes[0] && !bytes[1]))
        return UTF16_LITTLE;
    if ((bytes[0] == 0xFE && bytes[1] == 0xFF) || (!bytes[0] && bytes[1]))
        return UTF16_BIG;
    return UTF8;
}

static uint32_t unit_at(const unsigned char *bytes, encoding order)
{
    return order == UTF16_BIG ? (uint32_t)bytes[0] << 8 | bytes[1] : (uint32_t)bytes[1] << 8 | bytes[0];
}

size_t encoding_put_utf8(uint32_t code, char *text)
{
    static const unsigned char lead_bits[] = {0x00, 0xC0, 0xE0, 0xF0};
    size_t tail = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = tail; i > 0; i--, code >>= 6)
        text[i] = (char)(0x80 | (code & 0x3F));
    text[0] = (char)(lead_bits[tail] | code);
    return tail + 1;
}

uint32_t encoding_join_surrogates(uint32_t first, uint32_t second)
{
    bool is_pair = (first & 0xFC00) == 0xD800 && (second & 0xFC00) == 0xDC00;
    return is_pair ? 0x10000 + ((first & 0x3FF) << 10 | (second & 0x3FF)) : 0;
}

/* A surrogate without its partner becomes invalid UTF-8, which the parser reports with its line. */
static size_t convert_utf16(const unsigned char *bytes, size_t byte_count, encoding order, char *text)
{
    size_t length = 0;
    for (size_t i = 0; i + 2 <= byte_count; i += 2) {
        uint32_t code = unit_at(bytes + i, order);
        uint32_t joined = i + 4 <= byte_count ? encoding_join_surrogates(code, unit_at(bytes + i + 2, order)) : 0;
        if (joined) {
            code = joined;
            i += 2;
        }
        length += encoding_put_utf8(code, text + length);
    }
    return length;
}

static void unify_line_ends(char *text)
{
    for (char *at = strchr(text, '\r'); at; at = strchr(at, '\r'))
        *at = at[1] == '\n' ? ' ' : '\n';
}

engine_status encoding_decode(const char *source, const char *bytes, size_t byte_count, char **text)
{
    encoding found = detect((const unsigned char *)bytes, byte_count);
    char *decoded;
    /* Two bytes of UTF-16 make at most three of UTF-8. */
    TRY(ALLOCATE(decoded, byte_count + byte_count / 2 + 1));
    size_t length = byte_count;
    if (found == UTF8)
        memcpy(decoded, bytes, byte_count);
    else
        length = convert_utf16((const unsigned char *)bytes, byte_count, found, decoded);

    if (strlen(decoded) != length) {
        free(decoded);
        return FAIL(ENGINE_ERROR_CONFIG, "%s is not UTF-8 or UTF-16 text; a config is a JSON file", source);
    }
    unify_line_ends(decoded);
    *text = decoded;
    return ENGINE_OK;
}

void encoding_make_printable(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        size_t tail = (size_t)(*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
        if (strnlen((char *)at + 1, tail) < tail) {
            *at = '\0';
            return;
        }
        if (*at < ' ' || *at == 0x7F)
            *at = '?';
    }
}

bool encoding_is_utf8(const char *text)
{
    static const uint32_t least_codes[] = {0, 0x80, 0x800, 0x10000};
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        int more = (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
        if ((*at & 0xC0) == 0x80 || *at >= 0xF8)
            return false;
        uint32_t code = *at++ & 0x7F >> more;
        for (int i = 0; i < more; i++) {
            if ((*at & 0xC0) != 0x80)
                return false;
            code = code << 6 | (*at++ & 0x3F);
        }
        if (code < least_codes[more] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000))
            return false;
    }
    return true;
}
