/* The keys of DeepSpeed 0.19.6, from its config reference and its config classes, by what must become of them. */
#include "tests/config/fixture.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum { HONOURED, NOTED, WARNED, REFUSED } outcome;

typedef struct {
    outcome expected;
    const char *value, *type; /* the type of the optimizer or the scheduler, for their params */
    const char *section, *names;
} key_list;

#define ZERO "zero_optimization."
#define OFFLOAD ZERO "offload_optimizer."
#define OPTIMIZER "optimizer.params."
#define SCHEDULER "scheduler.params."
#define ON "{\"enabled\": true}"

/* clang-format off */
static const key_list lists[] = {
    {HONOURED, "2", NULL, "",
     "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"},
    {HONOURED, "2", NULL, ZERO, "stage reduce_bucket_size allgather_bucket_size"},
    {HONOURED, "false", NULL, ZERO, "overlap_comm ignore_unused_parameters"},
    {HONOURED, "\"cpu\"", NULL, OFFLOAD, "device"},
    {HONOURED, "\"SGD\"", NULL, "optimizer.", "type"},
    {HONOURED, "0.5", "Adam", OPTIMIZER, "lr eps weight_decay"},
    {HONOURED, "[0.5, 0.25]", "Adam", OPTIMIZER, "betas"},
    {HONOURED, "false", "Adam", OPTIMIZER, "adam_w_mode bias_correction torch_adam"},
    {HONOURED, "0.5", "SGD", OPTIMIZER, "momentum dampening"},
    {HONOURED, "false", "SGD", OPTIMIZER, "nesterov"},
    {HONOURED, "0.5", "Adagrad", OPTIMIZER, "lr_decay initial_accumulator_value"},
    {HONOURED, "\"OneCycle\"", NULL, "scheduler.", "type"},
    {HONOURED, "2000", "WarmupDecayLR", SCHEDULER,
     "warmup_min_lr warmup_max_lr warmup_num_steps total_num_steps last_batch_iteration"},
    {HONOURED, "\"fp32\"", NULL, "", "communication_data_type"},
    {HONOURED, "false", NULL, OFFLOAD, "pin_memory"},
    {HONOURED, "0.5", NULL, OFFLOAD, "ratio"},
    {HONOURED, "\"linear\"", "WarmupLR", SCHEDULER, "warmup_type"},
    {HONOURED, "0.5", "WarmupCosineLR", SCHEDULER, "warmup_min_ratio cos_min_ratio"},
    {HONOURED, "0.5", "OneCycle", SCHEDULER,
     "cycle_min_lr cycle_max_lr decay_lr_rate cycle_min_mom cycle_max_mom decay_mom_rate"},
    {HONOURED, "2", "OneCycle", SCHEDULER,
     "cycle_first_step_size cycle_second_step_size cycle_first_stair_count cycle_second_stair_count decay_step_size"},
    {HONOURED, "false", "OneCycle", SCHEDULER, "cycle_momentum"},
    {HONOURED, "2", "LRRangeTest", SCHEDULER, "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate"},
    {HONOURED, "true", "LRRangeTest", SCHEDULER, "lr_range_test_staircase"},
    {HONOURED, "true", NULL, "fp16.", "enabled consecutive_hysteresis fp16_master_weights_and_grads"},
    {HONOURED, "4", NULL, "fp16.", "loss_scale initial_scale_power loss_scale_window hysteresis min_loss_scale"},
    {HONOURED, "true", NULL, "bf16.", "enabled bf16_master_weights_and_grads bf16_optimizer_states"},

    {NOTED, "true", NULL, "",
     "prescale_gradients sparse_gradients wall_clock_breakdown memory_breakdown dump_state disable_allgather "
     "graph_harvesting disable_python_gc zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
     "use_data_before_expert_parallelism managed_gradient_accumulation fp16.auto_cast bf16.immediate_grad_update "
     "bf16.check_grad_overflow optimizer.legacy_fusion"},
    {NOTED, "2", NULL, "", "steps_per_print gradient_predivide_factor vocabulary_size log_level"},
    {NOTED, "\"fp32\"", NULL, "", "seq_parallel_communication_data_type amp.opt_level"},
    {NOTED, ON, NULL, "",
     "aio checkpoint comet comms_logger compile csv_monitor data_types datastates eigenvalue flops_profiler nebula "
     "tensorboard timers wandb " ZERO "offload_param " ZERO "leaf_module " ZERO "zeropp_loco_param"},
    {NOTED, "true", NULL, ZERO,
     "allgather_partitions reduce_scatter contiguous_gradients compute_grad_norm parameter_alignment "
     "round_robin_gradients use_multi_rank_bucket_allreduce load_from_fp32_weights elastic_checkpoint legacy_stage1 "
     "cpu_offload_param zero_quantized_weights zero_quantized_nontrainable_weights "
     "zero_quantized_gradients mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint "
     "override_module_apply log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory "
     "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save "
     "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential"},
    {NOTED, "2", NULL, ZERO,
     "sub_group_size zero_hpz_partition_size mics_shard_size stage3_max_live_parameters stage3_max_reuse_distance "
     "stage3_prefetch_bucket_size stage3_param_persistence_threshold stage3_model_persistence_threshold "
     "stage3_module_granularity_threshold"},
    {NOTED, "1", NULL, OFFLOAD,
     "nvme_path buffer_count fast_init pipeline_read pipeline_write super_offload cpuadam_cores_perc"},
    {NOTED, "true", "Adam", OPTIMIZER, "fused foreach capturable differentiable set_grad_none fp32_optimizer_states"},

    {WARNED, ON, NULL, "",
     "activation_checkpointing autotuning compression_training curriculum_learning data_efficiency elasticity "
     "expert_parallel hybrid_engine pipeline progressive_layer_drop sparse_attention tensor_parallel torch_autocast "
     "weight_quantization"},
    {WARNED, "true", NULL, "", "dataloader_drop_last"},
    {WARNED, "1", "Adam", OPTIMIZER,
     "max_grad_norm max_coeff min_coeff freeze_step cuda_aware comm_backend_name coeff_beta factor_max factor_min "
     "factor_threshold var_freeze_step var_update_scaler local_step_scaler local_step_clipper muon_lr adam_lr "
     "ns_method per_head_muon"},

    {REFUSED, "true", NULL, "", "amp.enabled " OPTIMIZER "amsgrad " OPTIMIZER "maximize"},
    {REFUSED, "false", NULL, "", "managed_gradient_accumulation"},
    {REFUSED, "\"sum\"", NULL, "", "gradient_allreduce_op"},
    {REFUSED, ON, NULL, "", "quantize_training " ZERO "zenflow"},
};
/* clang-format on */

static json_t *config_with(const char *path, const key_list *list)
{
    const char *dot = strchr(path, '.');
    if (!dot)
        return json_pack("{so}", path, json_loads(list->value, JSON_DECODE_ANY, NULL));
    json_t *section = config_with(dot + 1, list);
    if (list->type && json_object_get(section, "params"))
        json_object_set_new(section, "type", json_string(list->type));
    return json_pack("{s%o}", path, (size_t)(dot - path), section);
}

static bool is_honoured(const json_t *report, const char *path, const char *given)
{
    const json_t *setting = json_object_get(json_object_get(report, "settings"), path);
    json_t *value = json_object_get(setting, "value"), *wanted = json_loads(given, JSON_DECODE_ANY, NULL);
    bool is_same =
        json_equal(value, wanted) || (json_is_real(value) && json_real_value(value) == json_number_value(wanted));
    json_decref(wanted);
    return is_same && strcmp(json_string_value(json_object_get(setting, "origin")), "config_json") == 0;
}

static bool is_named_in(const json_t *report, const char *field, const char *path)
{
    char *text = json_dumps(json_object_get(report, field), JSON_ENCODE_ANY);
    bool is_named = strstr(text, path);
    free(text);
    return is_named;
}

static void check_key(const char *path, const key_list *list)
{
    json_t *config = config_with(path, list);
    /* A precision's keys act only in that precision. */
    json_object_set_new(json_object_get(config, "bf16"), "enabled", json_true());
    json_object_set_new(json_object_get(config, "fp16"), "enabled", json_true());
    char *json = json_dumps(config, 0), *text;
    engine_status status = engine_check_config(NULL, json, 1, &text);
    json_t *report = json_loads(text, 0, NULL);
    const bool outcomes[] = {[HONOURED] = is_honoured(report, path, list->value),
                             [NOTED] = is_named_in(report, "no_effect", path),
                             [WARNED] = is_named_in(report, "warnings", path),
                             [REFUSED] = is_named_in(report, "error", path)};
    ck_assert_msg(!strstr(text, "not a known key"), "%s is unknown", path);
    ck_assert_msg((status != ENGINE_OK) == (list->expected == REFUSED), "%s gives status %d", path, status);
    for (outcome each = HONOURED; each <= REFUSED; each++)
        ck_assert_msg(outcomes[each] == (each == list->expected), "%s: outcome %d is %d", path, each, outcomes[each]);
    json_decref(report);
    json_decref(config);
    free(text);
    free(json);
}

START_TEST(no_key_of_deepspeeds_is_unknown_or_dropped_in_silence)
{
    const key_list *list = &lists[_i];
    for (const char *name = list->names; *name; name += strspn(name, " ")) {
        char path[128];
        int length = (int)strcspn(name, " ");
        snprintf(path, sizeof path, "%s%.*s", list->section, length, name);
        check_key(path, list);
        name += length;
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("config documented keys");
    TCase *tests = suite_add_case(suite, "documented keys");
    tcase_add_loop_test(tests, no_key_of_deepspeeds_is_unknown_or_dropped_in_silence, 0, LENGTH_OF(lists));
    return suite;
}
