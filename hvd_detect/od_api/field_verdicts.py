"""A section of a pipeline config that remembers what its reader made of each field."""

from collections.abc import Iterator
from typing import Any, NoReturn

from hvd_detect.errors import InputError
from hvd_detect.od_api.report import APPROXIMATED, HONOURED, WITHOUT_EFFECT, Line

_Verdict = tuple[str, str]
# The paths that were read, the verdicts by path, and the defaults that were approximated.
_Notes = tuple[set[str], dict[str, _Verdict], dict[str, Line]]


class Fields:
    """Reading a field, as an attribute, counts as honouring it, unless another verdict is given."""

    def __init__(
        self,
        message: Any,
        source: str,
        place: str = "",
        notes: _Notes | None = None,
    ) -> None:
        self._message, self.source, self._place = message, source, place
        self._notes = self._read, self._verdicts, self._defaults = notes or (set(), {}, {})

    def __getattr__(self, name: str) -> Any:
        field, value = self._message.DESCRIPTOR.fields_by_name[name], getattr(self._message, name)
        self._read.add(self.path(name))
        if field.message_type is None:
            return _plain(field, value)
        if not field.is_repeated:
            return Fields(value, self.source, f"{self.path(name)}.", self._notes)
        places = (f"{self.path(name)}[{number}]." for number in range(1, len(value) + 1))
        return [Fields(x, self.source, y, self._notes) for x, y in zip(value, places, strict=True)]

    def path(self, name: str) -> str:
        return self._place + name

    def has(self, name: str) -> bool:
        return any(field.name == name for field, _ in self._message.ListFields())

    @property
    def chosen(self) -> str | None:
        """Which of the fields that exclude each other is set."""
        return self._message.WhichOneof("choice")

    def one_of(self, *known: str) -> tuple[str, "Fields"]:
        if (name := self.chosen) not in known:
            problem = f"holds {name}, which hvd_detect does not have" if name else "is empty"
            raise InputError(
                f"{self.source}: {self._place.rstrip('.')} {problem}. Use {' or '.join(known)}."
            )
        return str(name), getattr(self, str(name))

    def approximate(self, names: str, how: str) -> None:
        self._verdicts |= {self.path(name): (APPROXIMATED, how) for name in names.split()}

    def ignore(self, names: str, why: str) -> None:
        self._verdicts |= {self.path(name): (WITHOUT_EFFECT, why) for name in names.split()}

    def approximate_unless(self, name: str, ours: object, how: str) -> None:
        """Reports the field as approximated unless it has that value, if only by default."""
        if (value := getattr(self, name)) != ours:
            self.approximate(name, how)
            self.approximate_default(name, _shown(value), how)

    def approximate_default(self, name: str, value: str, how: str) -> None:
        if not self.has(name):
            path = self.path(name)
            self._defaults[path] = Line(path, f"{value} (the default)", APPROXIMATED, how)

    def require(self, **values: object) -> None:
        for name, value in values.items():
            if getattr(self, name) != value:
                self.refuse(name, f"hvd_detect has only {_shown(value)}. Set it to that.")

    def refuse(self, name: str, fix: str) -> NoReturn:
        value = getattr(self, name)
        shown = "set" if isinstance(value, Fields) else _shown(value)
        raise InputError(f"{self.source}: {self.path(name)} is {shown}, but {fix}")

    def lines(self) -> list[Line]:
        """A line for each field that is set, and for each default that is approximated."""
        return [*self._set_lines(None, is_read=True), *self._defaults.values()]

    def _set_lines(self, inherited: _Verdict | None, is_read: bool) -> Iterator[Line]:
        for field, value in self._message.ListFields():
            path = self.path(field.name)
            verdict, was_read = self._verdicts.get(path, inherited), path in self._read
            verdict = verdict or (None if was_read else UNUSED.get(field.name))
            is_default = field.message_type is None and value == field.default_value
            is_honoured = was_read or (is_default and is_read)
            judgement = verdict or ((HONOURED, "") if is_honoured else (APPROXIMATED, LEFT_OUT))
            if field.message_type is None:
                yield Line(path, _shown(_plain(field, value)), *judgement)
                continue
            inner = getattr(self, field.name)
            if not was_read:
                self._read.remove(path)
            for section in inner if field.is_repeated else [inner]:
                yield from list(section._set_lines(verdict, was_read)) or [
                    Line(path, "{}", *judgement)
                ]


LEFT_OUT = "left out: hvd_detect has nothing like it"


def _plain(field: Any, value: Any) -> Any:
    def one(item: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[item].name
        # A saved config spells 0.9 as 0.8999999761581421.
        return float(f"{item:.7g}") if isinstance(item, float) else item

    return tuple(map(one, value)) if field.is_repeated else one(value)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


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
