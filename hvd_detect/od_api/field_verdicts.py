"""Gives each field of a pipeline config its verdict, from how the translation has read it."""

from collections.abc import Iterator
from typing import Any, NoReturn

from hvd_detect.errors import InputError
from hvd_detect.od_api.report import APPROXIMATED, HONOURED, WITHOUT_EFFECT, Line, Verdict

LEFT_OUT = "left out: hvd_detect has nothing like it"


class _Ledger:
    """What the translation has made of one pipeline's fields, by their dotted paths."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.verdicts: dict[str, Verdict] = {}
        # The fields that the user has not set, and whose defaults are approximated.
        self.approximated_defaults: dict[str, Line] = {}


class Section:
    """A protobuf message of a pipeline config, which remembers which of its fields were read.

    Reading a field as an attribute counts as honouring it, unless another verdict is given. So a
    translation must read a field only where it uses the value. A field that holds a message is
    returned as a `Section`.
    """

    def __init__(
        self, message: Any, source: str, prefix: str = "", ledger: _Ledger | None = None
    ) -> None:
        self.source = source  # the file's name, for errors
        self._message = message
        self._prefix = prefix  # this section's own path, with a dot at its end
        self._ledger = ledger or _Ledger()

    def __getattr__(self, name: str) -> Any:
        field = self._message.DESCRIPTOR.fields_by_name[name]
        self._ledger.read.add(self.path(name))
        if field.message_type is None:
            return _plain(field, getattr(self._message, name))
        sections = self._sections_in(field)
        return sections if field.is_repeated else sections[0]

    def path(self, name: str) -> str:
        """Returns a field's dotted path from the top of the pipeline."""
        return self._prefix + name

    def has(self, name: str) -> bool:
        """Whether the user has set this field. Asking does not count as reading it."""
        return any(field.name == name for field, _ in self._message.ListFields())

    @property
    def chosen(self) -> str | None:
        """The name of the one that is set, among this section's fields that exclude each other."""
        return self._message.WhichOneof("choice")

    def one_of(self, *known: str) -> tuple[str, "Section"]:
        """Returns the chosen field's name and section. Refuses a choice that is not `known`."""
        name = self.chosen
        if name is None or name not in known:
            problem = f"holds {name}, which hvd_detect does not have" if name else "is empty"
            raise InputError(
                f"{self.source}: {self._prefix.rstrip('.')} {problem}. Use {' or '.join(known)}."
            )
        return name, getattr(self, name)

    def require_choice(self, name: str) -> "Section":
        """Returns the section of this name. Refuses a config that has chosen another."""
        _, section = self.one_of(name)
        return section

    def require(self, **values: object) -> None:
        """Refuses the config unless these fields have these values."""
        for name, value in values.items():
            if getattr(self, name) != value:
                self.refuse(name, f"hvd_detect has only {_shown(value)}. Set it to that.")

    def refuse(self, name: str, fix: str) -> NoReturn:
        """Raises the error "FILE: FIELD is VALUE, but FIX"."""
        value = getattr(self, name)
        shown = "set" if isinstance(value, Section) else _shown(value)
        raise InputError(f"{self.source}: {self.path(name)} is {shown}, but {fix}")

    def ignore(self, names: str, why: str) -> None:
        """Reports fields as without effect, if they are set. Spaces separate their `names`."""
        for name in names.split():
            self._ledger.verdicts[self.path(name)] = Verdict(WITHOUT_EFFECT, why)

    def approximate(self, names: str, how: str) -> None:
        """Reports fields as approximated, if they are set. Spaces separate their `names`."""
        for name in names.split():
            self._ledger.verdicts[self.path(name)] = Verdict(APPROXIMATED, how)

    def approximate_unless(self, name: str, ours: object, how: str) -> None:
        """Reports a field as approximated if its value, or else its default, is not `ours`."""
        value = getattr(self, name)
        if value != ours:
            self.approximate(name, how)
            self.approximate_default(name, _shown(value), how)

    def approximate_default(self, name: str, value: str, how: str) -> None:
        """Reports a field's default `value` as approximated, if the field is not set."""
        if not self.has(name):
            path = self.path(name)
            line = Line(path, f"{value} (the default)", APPROXIMATED, how)
            self._ledger.approximated_defaults[path] = line

    def lines(self) -> list[Line]:
        """Returns a line for each field that is set, and for each default that is approximated."""
        set_fields = self._lines_of_set_fields(inherited=None, is_section_read=True)
        return [*set_fields, *self._ledger.approximated_defaults.values()]

    def _lines_of_set_fields(
        self, inherited: Verdict | None, is_section_read: bool
    ) -> Iterator[Line]:
        """Yields the lines. A verdict on a whole section is `inherited` by the fields in it."""
        for field, value in self._message.ListFields():
            path = self.path(field.name)
            is_read = path in self._ledger.read
            explicit = self._ledger.verdicts.get(path, inherited)
            if explicit is None and not is_read:
                explicit = _VERDICTS_ON_UNREAD.get(field.name)

            is_default = field.message_type is None and value == field.default_value
            if explicit is not None:
                verdict = explicit
            elif is_read or (is_default and is_section_read):
                verdict = Verdict(HONOURED)
            else:
                verdict = Verdict(APPROXIMATED, LEFT_OUT)

            if field.message_type is None:
                yield Line(path, _shown(_plain(field, value)), *verdict)
                continue
            for section in self._sections_in(field):
                inner_lines = list(section._lines_of_set_fields(explicit, is_read))
                yield from inner_lines or [Line(path, "{}", *verdict)]

    def _sections_in(self, field: Any) -> list["Section"]:
        """Returns the messages in a field, without counting the field as read."""
        value = getattr(self._message, field.name)
        path = self.path(field.name)
        if not field.is_repeated:
            return [Section(value, self.source, f"{path}.", self._ledger)]
        return [
            Section(message, self.source, f"{path}[{number}].", self._ledger)
            for number, message in enumerate(value, 1)
        ]


def _plain(field: Any, value: Any) -> Any:
    """Returns a field's value with an enum as its name, and a repeated field as a tuple."""

    def plain_item(item: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[item].name
        # A saved config spells 0.9 as 0.8999999761581421.
        return float(f"{item:.7g}") if isinstance(item, float) else item

    return tuple(map(plain_item, value)) if field.is_repeated else plain_item(value)


def _shown(value: object) -> str:
    """Spells a value as a pipeline config does."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _verdicts_by_name(kind: str, names_by_reason: dict[str, str]) -> dict[str, Verdict]:
    return {
        name: Verdict(kind, reason)
        for reason, names in names_by_reason.items()
        for name in names.split()
    }


# The fields that no translation reads, wherever they stand. Each reason lists its fields' names.
_UNREAD_WITHOUT_EFFECT = {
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
_UNREAD_APPROXIMATED = {
    "new layers take our own first values": "initializer",
    "a box with several classes counts as several boxes": "merge_multiple_label_boxes",
    "padding follows TensorFlow's SAME, on a canvas that is not rounded up further": (
        "use_explicit_padding pad_to_multiple"
    ),
}
_VERDICTS_ON_UNREAD = {
    **_verdicts_by_name(WITHOUT_EFFECT, _UNREAD_WITHOUT_EFFECT),
    **_verdicts_by_name(APPROXIMATED, _UNREAD_APPROXIMATED),
}
