/* The manifest reader, with the rank files of checkpoint/ in the working folder. The input is given the checksum that
 * it needs, unless it begins with "!". */
#include "engine/checkpoint/manifest.h"

#include "engine/checkpoint/directory.h"
#include "tests/fuzz/subject.h"
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { RANK_COUNT = 2, MOST_RANK_FILE_BYTES = 1 << 16 };

static void copy_rank_files(void)
{
    for (int rank = 0; rank < RANK_COUNT; rank++) {
        file_path path;
        char *bytes;
        int64_t count;
        REQUIRE(path_format(&path, "checkpoint/%s", directory_rank_file(rank).text) == ENGINE_OK);
        REQUIRE(file_read_whole(path.text, MOST_RANK_FILE_BYTES, &bytes, &count) == ENGINE_OK);
        subject_write(directory_rank_file(rank).text, bytes, (size_t)count);
        free(bytes);
    }
}

static void write_sealed(const uint8_t *data, size_t size)
{
    static const char key[] = MANIFEST_CHECKSUM_KEY;
    size_t covered = size, end_bytes = sizeof key + CHECKSUM_DIGITS + sizeof MANIFEST_CLOSING;
    for (size_t i = 0; i + strlen(key) <= size; i++)
        covered = memcmp(data + i, key, strlen(key)) == 0 ? i : covered;
    char *text = malloc(covered + end_bytes);
    REQUIRE(text);
    memcpy(text, data, covered);
    int length = snprintf(text + covered, end_bytes, "%s%016llx%s", key, (unsigned long long)XXH3_64bits(data, covered),
                          MANIFEST_CLOSING);
    subject_write(MANIFEST_NAME, text, covered + (size_t)length);
    free(text);
}

static void require_inside(const manifest *contents, file_extent extent)
{
    REQUIRE(extent.file < contents->file_count && extent.offset >= 0 && extent.bytes >= 0);
    REQUIRE(extent.offset + extent.bytes <= contents->files[extent.file].bytes);
}

static bool reads(void)
{
    manifest contents;
    bool is_read = subject_accepted(manifest_read(subject_path(MANIFEST_NAME).text, &contents), MANIFEST_NAME);
    for (size_t i = 0; is_read && i < contents.file_count; i++) {
        REQUIRE(!strchr(contents.files[i].name, '/') && strcmp(contents.files[i].name, "..") != 0);
        require_inside(&contents, contents.files[i].header);
    }
    for (size_t i = 0; is_read && i < contents.piece_count; i++) {
        const saved_piece *piece = &contents.pieces[i];
        REQUIRE(piece->tensor < contents.tensor_count && piece->first >= 0);
        REQUIRE(piece->first + piece->count <= contents.tensors[piece->tensor].element_count);
        require_inside(&contents, piece->place);
    }
    if (is_read)
        require_inside(&contents, contents.host_state);
    manifest_destroy(&contents);
    return is_read;
}

static bool inspects(const char *name, uint32_t flags)
{
    json_t *report = subject_inspect(name, flags);
    bool has_report = report != NULL;
    json_decref(report);
    return has_report;
}

static bool loads(bool is_verified)
{
    file_path folder = subject_path(""), exported = subject_path("exported");
    bool is_exported = subject_accepted(engine_export_checkpoint(folder.text, exported.text, ENGINE_FP32, 0), "");
    REQUIRE(is_exported ? inspects("exported", 0) : !is_verified);

    uint64_t before = subject_digest();
    if (!subject_accepted(engine_load(subject_engine(), folder.text, NULL, NULL), "")) {
        REQUIRE(subject_digest() == before);
        return false;
    }
    REQUIRE(is_verified);
    subject_require_weights_of(exported.text);
    subject_step();
    return true;
}

bool target_accepts(const uint8_t *data, size_t size)
{
    static bool has_rank_files;
    if (!has_rank_files)
        copy_rank_files();
    has_rank_files = true;
    if (size > 0 && data[0] == '!')
        subject_write(MANIFEST_NAME, data + 1, size - 1);
    else
        write_sealed(data, size);
    return reads() && loads(inspects("", ENGINE_VERIFY));
}
