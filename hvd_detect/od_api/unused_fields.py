"""The verdict on a field that no translation reads, wherever it stands."""

from hvd_detect.od_api.report import APPROXIMATED, WITHOUT_EFFECT

_WITHOUT_EFFECT = {
    "the ranks always take each step together": (
        "sync_replicas replicas_to_aggregate startup_delay_steps eval_master"
    ),
    "our reader sizes its own buffers and threads": (
        "num_readers num_parallel_batches num_prefetch_batches queue_capacity min_after_dequeue "
        "read_block_length prefetch_size num_parallel_map_calls batch_queue_capacity "
        "num_batch_queue_threads prefetch_queue_capacity drop_remainder include_source_id name"
    ),
    "training shuffles all records each epoch, and scoring takes each once": (
        "shuffle shuffle_buffer_size filenames_shuffle_buffer_size num_epochs"
    ),
    "it only chooses how TensorFlow computes the same thing": (
        "use_static_shapes use_static_shapes_for_eval use_matmul_gather use_matmul_crop_and_resize "
        "use_matmul_gather_in_matcher use_static_balanced_label_sampler inplace_batchnorm_update "
        "use_partitioned_nms use_partitioned_nms_in_first_stage use_combined_nms use_cpu_nms "
        "use_combined_nms_in_first_stage unpad_groundtruth_tensors anchorwise_output resize_masks "
        "run_fine_tune_checkpoint_dummy_computation normalize_coordinates op use_hard_nms "
        "use_native_resize_op compute_heatmap_sparse task_name"
    ),
    "no box is cut off": "max_number_of_boxes",
    "train.precision decides": "use_bfloat16",
    "train.keep_checkpoints decides": "keep_checkpoint_every_n_hours",
    "a checkpoint's own layout decides": "fine_tune_checkpoint_version",
    "the records show their kind of mask, and a model with masks always loads them": (
        "mask_type load_instance_masks eval_instance_masks"
    ),
    "a class is found by either name": "use_display_name",
    "all validation images are scored, every train.eval_every steps": (
        "num_examples max_evals eval_interval_secs batch_size sample_1_of_n_examples"
    ),
    "each class's scores are always given": (
        "include_metrics_per_category all_metrics_per_category"
    ),
    "the run draws its own pictures and curves": (
        "num_visualizations min_score_threshold max_num_boxes_to_visualize skip_scores skip_labels "
        "visualize_groundtruth_boxes groundtruth_box_visualization_color visualization_export_dir "
        "keep_image_id_for_visualization_export retain_original_images summarize_gradients "
        "save_graph export_path"
    ),
    "every class counts in every image": "image_classes_field_map_empty_to_ones",
    "this model has no keypoints": "keypoint_flip_permutation keypoint_edge parameterized_metric",
    "the records show how many keypoints they have": "num_keypoints",
    "the norm that follows would cancel a bias": "force_use_bias",
    "a class layer has no column for the background, unless it is a softmax": (
        "encode_background_as_zeros"
    ),
}
_APPROXIMATED = {
    "new layers take our own first values": "initializer",
    "a box with several classes counts as several boxes": "merge_multiple_label_boxes",
    "padding follows TensorFlow's SAME, on a canvas that is not rounded up further": (
        "use_explicit_padding pad_to_multiple"
    ),
}
UNUSED = {
    name: (verdict, reason)
    for verdict, reasons in ((WITHOUT_EFFECT, _WITHOUT_EFFECT), (APPROXIMATED, _APPROXIMATED))
    for reason, names in reasons.items()
    for name in names.split()
}
