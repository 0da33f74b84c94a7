"""Every setting, with its type, default, role and description. `make settings` writes docs/settings.md."""

import math
import os
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from wbgan_dist.config.shape import Shape
from wbgan_dist.system.errors import UserError


class Role(Enum):
    """What a setting affects, and so whether a resume may change it. The default is its section's role."""

    FIXED = auto()  # parameter shapes or the data order, which a resume cannot change
    EXPERIMENT = auto()  # the trained model; a resume needs run.allow_changes
    ARITHMETIC = auto()  # only floating-point rounding and speed
    LENGTH = auto()
    PATH = auto()  # storage, which may differ between nodes
    OPERATION = auto()  # logging, checkpointing, evaluation and timeouts


class DependentSettingError(ValueError):
    """The settings in `keys` depend on one whose value makes them invalid. Unsetting them resolves it."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @field_validator("*", mode="before")
    @classmethod
    def _parse_none(cls, value: Any, info: ValidationInfo) -> Any:
        is_optional = cls.model_fields[str(info.field_name)].default is None
        return None if is_optional and normalize_case(value) in ("none", "null") else value

    @classmethod
    def get_roles(cls, inherited: Role = Role.EXPERIMENT) -> dict[str, Role]:
        """Return the role of each setting by its dotted key."""
        roles: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            role = next((item for item in field.metadata if isinstance(item, Role)), inherited)
            roles[name] = field.default.get_roles(role) if isinstance(field.default, Section) else role
        return flatten_dict(roles)


def flatten_dict(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= (
            flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
        )
    return flat


def unflatten_dict(flat: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    return tree


def parse_number(value: Any) -> Any:
    """Convert numeric text such as 1e5 to an int or a float, and return any other `value` unchanged."""
    try:
        parsed = float(value)
    except (TypeError, ValueError):
        return value
    return int(parsed) if parsed.is_integer() else parsed


def normalize_case(value: Any) -> Any:
    """Convert a registry name to lower case. A plug-in's `module:name` is case-sensitive."""
    return value.lower() if isinstance(value, str) and ":" not in value else value


def _parse_list(value: Any) -> Any:
    """Parse a list from the command line: `a,b`, `[a,b]` or `none`."""
    if normalize_case(value) == "none":
        return []
    return value.strip("[]()").replace(",", " ").split() if isinstance(value, str) else value or []


NonNegativeInt = Annotated[int, BeforeValidator(parse_number), Field(ge=0)]
PositiveInt = Annotated[int, BeforeValidator(parse_number), Field(gt=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(ge=0, le=1)]
CaseInsensitive = BeforeValidator(normalize_case)
CaseInsensitiveOrNone = BeforeValidator(lambda value: normalize_case("none" if value is None else value))
CommaSeparated = BeforeValidator(_parse_list)
LocalPath = Annotated[str, AfterValidator(os.path.expanduser)]  # shells do not expand run.dir=~/runs


DEFAULT_EXTRACTOR = "inception-tv"
DISTANCE_NAMES = ("sinkhorn", "debiased", "exact")
PAIR_BOUND_NAMES = ("pairs", "all-pairs", "soft-pairs")
MAX_TRANSPORT_BATCH_SIZE = 8192  # the cost matrix is quadratic in the batch size
MAX_FEATURE_TRANSPORT_BATCH_SIZE = 1024  # transport on features has about 100 cost matrices
MAX_EVAL_SAMPLES = 1_000_000
# The keys of each registry, so that a name is validated before torch is imported.
REGISTRY_NAMES = {
    "model.arch": ("resnet", "wbgan", "dcgan", "dcgan-nonorm", "biggan", "r3gan"),
    "loss.adversarial": ("wasserstein", "hinge", "nonsaturating", "relativistic"),
    "loss.penalty": ("gp", "gpreal", "div", "r1", "r12", "none"),
    "loss.bound": (*DISTANCE_NAMES, *PAIR_BOUND_NAMES, "none"),
}


def _parse_bound(value: Any) -> Any:
    value = normalize_case(parse_number("none" if value is None else value))
    if not isinstance(value, str) and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError("a constant bound must be a finite number above 0; use none for no bound")
    return value


class DataConfig(Section):
    path: Annotated[str | None, Role.PATH] = None
    """The training [shards](data.md): a directory, a pattern or a URL. It is required."""
    validation: Annotated[str | None, Role.PATH] = None
    """Held-out shards, for the [memorisation metrics](evaluation.md#is-it-memorising)."""
    flip: bool = False
    """Mirror each real image horizontally with probability 0.5."""
    balance_classes: Annotated[bool, Role.FIXED] = False
    """Sample every class equally often."""
    cache_gb: Annotated[PositiveFloat | None, Role.PATH] = None
    """The limit of each node's cache of decoded images, in GB; 32 if unset."""

    def require_path(self) -> str:
        if self.path is None:
            raise UserError("data.path is required: add data.path=SHARDS, the output of `wbgan shard`.")
        return self.path


class RunConfig(Section):
    dir: Annotated[LocalPath, Role.PATH] = "runs/default"
    """The run directory; `runs/PRESET-seedN` if unset."""
    init_from: Annotated[LocalPath | None, Role.PATH] = None
    """The run, checkpoint or export to [fine-tune](training.md#fine-tuning)."""
    allow_changes: Annotated[list[str], CommaSeparated] = Field(default=[])
    """The settings that this one start may change in a resumed run."""
    resume_step: Annotated[NonNegativeInt | Literal["best"] | None, CaseInsensitive] = None
    """Roll back to the checkpoint of this step, or to the one with the `best` FID."""
    minutes: PositiveFloat | None = None
    """Save and stop this many minutes after each start."""
    peer_timeout: PositiveFloat = 120
    """Abort if a process is silent for this many seconds."""
    stall_timeout: PositiveFloat = 3600
    """Abort if the job makes no progress for this many seconds."""


class ModelConfig(Section):
    arch: Annotated[str, CaseInsensitive] = "biggan"
    """`resnet`, `wbgan`, `dcgan`, `dcgan-nonorm`, `biggan`, `r3gan` or a plug-in."""
    resolution: Annotated[int | str, BeforeValidator(lambda size: Shape.parse(parse_number(size)).size)] = 128
    """A side from 16 to 1024, or width by height, such as `96x64`."""
    channels: Annotated[Literal[1, 3, 4], BeforeValidator(parse_number)] = 3
    """1 for grey, 3 for colour or 4 for RGBA."""
    width: PositiveInt = 32
    """The channel multiplier of both networks."""
    conditional: bool = False
    """Condition the networks on the shards' class labels. DCGAN does not support it."""
    whiten: bool = False
    """Amplify fine detail and colour in the critic's input."""
    feature_critic: Annotated[str, CaseInsensitiveOrNone] = "none"
    """The frozen vision transformer for a second critic: `dinov2-small`, `timm:NAME@SIDE` or `none`."""

    @property
    def shape(self) -> Shape:
        return Shape.parse(self.resolution, self.channels)

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if ":" not in self.arch:  # a plug-in may support any shape
            self.shape.get_pyramid()
        return self


class LossConfig(Section):
    """A field with a `default_factory` derives its default from the fields above it."""

    adversarial: Annotated[str, CaseInsensitive] = "wasserstein"
    """`wasserstein`, `hinge`, `nonsaturating`, `relativistic` or a plug-in."""
    penalty: Annotated[str, CaseInsensitiveOrNone] = "gpreal"
    """The gradient penalty: `gp`, `gpreal`, `div`, `r1`, `r12`, `none` or a plug-in."""
    penalty_weight: PositiveFloat | None = None
    """The penalty's weight. If unset, it is 10 for `gp` and `gpreal`, and otherwise 1."""
    penalty_every: PositiveInt = 1
    """The number of steps between penalties (lazy regularisation)."""
    clip_target: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Adapt the penalty's weight until this fraction of the pairs is clipped."""
    bound: Annotated[float | str, BeforeValidator(_parse_bound)] = Field(
        default_factory=lambda loss: "sinkhorn" if loss.get("adversarial") == "wasserstein" else "none"
    )
    """`sinkhorn`, `debiased`, `exact`, `pairs`, `all-pairs`, `soft-pairs`, `none`, a number or a plug-in. The
    default is `sinkhorn` for `wasserstein`; other losses have no bound."""
    bound_scale: PositiveFloat = 1.0
    """The bound's multiplier, or the margin of a bound on pairs."""
    bound_floor: NonNegativeFloat = Field(default_factory=lambda loss: float(loss.get("bound") == "debiased"))
    """The bound's minimum: by default 1 for `debiased`, and otherwise 0."""
    generator_weight: NonNegativeFloat = Field(
        default_factory=lambda loss: 0.5 * (loss.get("bound") in DISTANCE_NAMES)
    )
    """The weight of the generator's transport distance: by default 1 with `sinkhorn.features`, 0.5 if the
    bound is a distance, and otherwise 0."""
    generator_distance: Annotated[Literal["sinkhorn", "debiased", "exact"], CaseInsensitive] = Field(
        default_factory=lambda loss: loss["bound"] if loss.get("bound") in DISTANCE_NAMES else "sinkhorn"
    )
    """`sinkhorn`, `debiased` or `exact`: by default the bound's distance, or else `sinkhorn`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, values: Any) -> Any:
        """Null selects the default, except for `bound` and `penalty`, which it disables."""
        nullable = ("bound", "penalty")
        return {key: value for key, value in dict(values).items() if value is not None or key in nullable}

    @property
    def distances(self) -> set[str]:
        """The transport distances that a step computes."""
        used = {self.bound, self.generator_distance if self.generator_weight else None}
        return {name for name in DISTANCE_NAMES if name in used}


class SinkhornConfig(Section):
    cost: Annotated[Literal["euclidean", "normalized"], CaseInsensitive] = "euclidean"
    """`euclidean`, or `normalized` as in the paper authors' code."""
    solver: Annotated[Literal["builtin", "geomloss"], CaseInsensitive] = "builtin"
    """`builtin` or `geomloss`."""
    epsilon: Annotated[float, Field(ge=1e-3, le=1)] = 0.01
    """The entropic regularisation, from 0.001 to 1 times the mean cost."""
    group_size: PositiveInt | None = None
    """Transport and pair images only within groups of this size."""
    features: Annotated[str, CaseInsensitive, Field(pattern="^(pixels|timm:.+)$")] = "pixels"
    """What the generator's distance compares: `pixels`, or the features of `timm:NAME`."""
    weights: Annotated[LocalPath | None, Role.PATH] = None
    """A local weights file for that network, from `wbgan fetch`."""


Augmentation = Annotated[Literal["color", "translation", "cutout", "scale"], CaseInsensitive]


class TrainConfig(Section):
    batch_size: Annotated[PositiveInt, Role.FIXED] = 64
    """The global batch size. The process count times `train.accumulate` must divide it."""
    steps: Annotated[PositiveInt | None, Role.LENGTH] = None
    """The run's length in steps. If one file or command gives several lengths, the first in this table
    applies."""
    images: Annotated[PositiveInt | None, Role.LENGTH] = None
    """The length in real images shown to the critic."""
    minutes: Annotated[Annotated[PositiveFloat, Field(le=1e9)] | None, Role.LENGTH] = None
    """The length in [training time](training.md#the-length-of-a-run)."""
    epochs: Annotated[PositiveFloat, Field(le=1e18), Role.LENGTH] = 200
    """The length in passes over the data."""
    critic_steps: Annotated[PositiveInt, Role.FIXED] = 1
    """The number of critic updates in a step."""
    accumulate: PositiveInt = 1
    """The number of micro-batches for gradient accumulation. Only batch statistics are per micro-batch,
    so `resnet`, `wbgan` and `r3gan` may change it without `run.allow_changes`."""
    freeze: Annotated[list[Annotated[str, CaseInsensitive]], CommaSeparated, Role.FIXED] = Field(default=[])
    """The layers that are not trained, such as `critic.blocks.0`."""
    optimizer: Annotated[Literal["adam", "muon"], CaseInsensitive] = "adam"
    """`adam` or `muon`."""
    lr: PositiveFloat = 1e-4
    """The learning rate of both networks."""
    critic_lr: PositiveFloat | None = None
    """A separate learning rate for the critic."""
    generator_lr: PositiveFloat | None = None
    """A separate learning rate for the generator."""
    adam_lr_ratio: PositiveFloat = 1.0
    """With `muon`, the learning rate's multiplier for the weights that Adam updates."""
    lr_decay: Annotated[Literal["none", "inverse-sqrt"], CaseInsensitiveOrNone] = "none"
    """`inverse-sqrt` divides the rate by `sqrt(1 + step / 50)`, and in the run's second half also lowers it
    linearly to 5% of that."""
    betas: Annotated[tuple[Beta, Beta], CommaSeparated] = (0.0, 0.999)
    """Adam's betas. The first is also Muon's momentum."""
    eps: PositiveFloat = 1e-6
    """Adam's epsilon."""
    ema_images: NonNegativeInt = 50_000
    """The half-life, in images, of the generator's exponential moving average (EMA). It is capped at a tenth
    of the run so far."""
    augment: Annotated[list[Augmentation], CommaSeparated] = Field(default=[])
    """The critic's augmentations: any of `color`, `translation`, `cutout` and `scale`."""
    augment_probability: Annotated[Probability | Literal["auto"], CaseInsensitive] = 1.0
    """The probability of each augmentation. `auto` rises logarithmically from 0 at epoch 2 to 0.8 at epoch
    200."""
    feature_critic_weights: Annotated[LocalPath | None, Role.PATH] = None
    """A local weights file for `model.feature_critic`, from `wbgan fetch`."""
    backend: Annotated[Literal["ddp", "zero1", "zero2"] | None, CaseInsensitive, Role.ARITHMETIC] = None
    """`ddp` if unset, or DeepSpeed's `zero1` or `zero2`."""
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp64"], CaseInsensitive, Role.ARITHMETIC] = "auto"
    """`bf16`, `fp32` or `fp64`. `auto` is `bf16` on a GPU that supports it, and otherwise `fp32`."""
    compile: Annotated[bool | Literal["auto"], CaseInsensitive, Role.ARITHMETIC] = "auto"
    """Compile the step, which `auto` does on a GPU. It needs gcc (g++ on a CPU) and Python's headers."""
    cuda_graph: Annotated[bool, Role.ARITHMETIC] = True
    """Replay the compiled step from a CUDA graph."""
    deterministic: Annotated[bool, Role.ARITHMETIC] = False
    """Use only deterministic GPU kernels, which may be slower."""

    @property
    def images_per_step(self) -> int:
        return self.batch_size * self.critic_steps

    @property
    def is_timed(self) -> bool:
        """Whether `minutes` sets the length. `steps` and `images` take precedence."""
        return bool(self.minutes) and not (self.steps or self.images)

    def compute_total_steps(self, dataset_size: int) -> int:
        images = self.images or round(self.epochs * dataset_size)
        return self.steps or max(1, -(-images // self.images_per_step))


class ScheduleConfig(Section):
    """Final values of a ramp that starts after `after` images and lasts `images` images."""

    images: PositiveInt | None = None
    """The length of the ramp, in images."""
    after: NonNegativeInt = 0
    """The number of images before the ramp starts."""
    lr: NonNegativeFloat | None = None
    """The final `train.lr`. The networks' separate rates keep their ratio to it."""
    beta2: Beta | None = None
    """Adam's final second beta."""
    penalty_weight: NonNegativeFloat | None = None
    """The final `loss.penalty_weight`. It cannot be combined with `loss.clip_target`."""
    bound_scale: PositiveFloat | None = None
    """The final `loss.bound_scale`."""
    ema_images: NonNegativeInt | None = None
    """The final `train.ema_images`."""
    augment_probability: Probability | None = None
    """The final `train.augment_probability`."""


class LogConfig(Section):
    every: PositiveInt = 100
    """The number of steps between records in `metrics.jsonl`."""
    early_steps: NonNegativeInt = 0
    """Log every step up to this one."""
    samples_every: NonNegativeInt = 5000
    """The number of steps between sample grids; 0 disables them."""
    trackers: Annotated[list[Annotated[str, CaseInsensitive]], CommaSeparated] = Field(
        default=["tensorboard"]
    )
    """Any of Accelerate's trackers, such as `tensorboard,wandb`."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 10_000
    """The number of steps between checkpoints; 0 disables this interval."""
    minutes: PositiveFloat = 15
    """Also save when this many minutes have passed since the last checkpoint."""
    keep: Annotated[PositiveInt, Field(ge=2)] = 3
    """The number of recent checkpoints that are [kept](clusters.md#checkpoints); at least 2."""


class EvalConfig(Section):
    every: NonNegativeInt = 10_000
    """The number of steps between evaluations. The last step is evaluated too, unless this is 0."""
    at_start: bool = False
    """Also evaluate the untrained generator."""
    plain: Annotated[Literal["always", "final"], CaseInsensitive] = "always"
    """When to score the non-EMA generator as well: `always`, or at the `final` step."""
    samples: Annotated[PositiveInt, Field(ge=4, le=MAX_EVAL_SAMPLES)] = 50_000
    """The number of generated images, up to 1,000,000."""
    extractor: str = DEFAULT_EXTRACTOR
    """The [feature extractor](evaluation.md#extractors)."""
    weights: Annotated[LocalPath | None, Role.PATH] = None
    """A local weights file for the extractor, from `wbgan fetch`."""
    metrics: Annotated[list[Annotated[str, CaseInsensitive]], CommaSeparated] = Field(default=["fid"])
    """Any of `fid`, `intra_fid`, `kid`, `is` and `pr` (precision and recall)."""
    batch_size: PositiveInt | None = None
    """The number of images in one forward pass; 250 on a GPU and 16 on a CPU if unset."""


class Config(Section):
    seed: Annotated[NonNegativeInt, Field(lt=2**32), Role.FIXED] = 0
    """The seed of the initial weights, the data order and all noise."""
    data: DataConfig = DataConfig()
    run: Annotated[RunConfig, Role.OPERATION] = RunConfig()
    model: Annotated[ModelConfig, Role.FIXED] = ModelConfig()
    loss: LossConfig = LossConfig()
    sinkhorn: SinkhornConfig = SinkhornConfig()
    train: TrainConfig = TrainConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    log: Annotated[LogConfig, Role.OPERATION] = LogConfig()
    checkpoint: Annotated[CheckpointConfig, Role.OPERATION] = CheckpointConfig()
    eval: Annotated[EvalConfig, Role.OPERATION] = EvalConfig()

    @model_validator(mode="before")
    @classmethod
    def _default_generator_weight_for_features(cls, values: dict[str, Any]) -> dict[str, Any]:
        if str(dict(values.get("sinkhorn", {})).get("features")).startswith("timm:"):
            return values | {"loss": {"generator_weight": 1.0} | dict(values.get("loss", {}))}
        return values

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if conflict := next(_find_conflicts(self), None):
            raise conflict if isinstance(conflict, DependentSettingError) else ValueError(conflict)
        return self

    @property
    def compares_pixels(self) -> bool:
        """Whether a term of the loss needs the real images of all ranks."""
        if self.loss.generator_weight and self.sinkhorn.features == "pixels":
            return True
        return isinstance(self.loss.bound, str) and self.loss.bound not in ("none", "all-pairs", "soft-pairs")

    @property
    def feature_networks(self) -> dict[str, str]:
        """The config key of the weights file of each frozen network that the loss uses, by network name."""
        keys = {
            self.sinkhorn.features: "sinkhorn.weights",
            self.model.feature_critic: "train.feature_critic_weights",
        }
        return {name: key for name, key in keys.items() if name not in ("pixels", "none")}

    def replace(self, settings: Mapping[str, Any]) -> Self:
        """Return a copy with `settings` applied by dotted key, and with derived defaults recomputed."""
        return self.model_validate(
            unflatten_dict(flatten_dict(self.model_dump(exclude_unset=True)) | dict(settings))
        )

    def to_flat_dict(self) -> dict[str, Any]:
        """Return the JSON value of each setting by its dotted key."""
        return flatten_dict(self.model_dump(mode="json"))

    def select_by_role(self, *roles: Role) -> dict[str, Any]:
        flat = self.to_flat_dict()
        return {key: flat[key] for key, role in self.get_roles().items() if role in roles}

    def get_experiment_settings(self) -> dict[str, Any]:
        """Return the settings that determine the trained model, apart from the length of the run."""
        return self.select_by_role(Role.FIXED, Role.EXPERIMENT)


def _find_conflicts(config: Config) -> Iterator[str | DependentSettingError]:
    """Yield an error or its message for each invalid combination of settings."""
    loss, train, schedule, sinkhorn = config.loss, config.train, config.schedule, config.sinkhorn
    batch_size, group_size = train.batch_size, sinkhorn.group_size or train.batch_size
    for key, divisor in {"train.accumulate": train.accumulate, "sinkhorn.group_size": group_size}.items():
        if batch_size % divisor:
            yield f"{key}={divisor} must divide train.batch_size={batch_size}"
    if (micro_batch_size := batch_size // train.accumulate) < 2:
        yield f"a micro-batch needs two images, but train.batch_size / train.accumulate is {micro_batch_size}"
    if "debiased" in loss.distances and (group_size % 2 or sinkhorn.cost != "euclidean"):
        yield (
            "the debiased distance needs sinkhorn.cost=euclidean, and an even batch and group size; "
            f"got {sinkhorn.cost} and a group size of {group_size}"
        )
    if (loss.distances or loss.bound in PAIR_BOUND_NAMES) and batch_size > MAX_TRANSPORT_BATCH_SIZE:
        yield (
            f"train.batch_size={batch_size} is above {MAX_TRANSPORT_BATCH_SIZE}, the limit for a "
            "transport distance and for pairs. Lower it, or set loss.bound to a number"
        )

    if loss.adversarial != "wasserstein" and loss.bound != "none":
        yield DependentSettingError(
            f"only the wasserstein loss has a bound. With {loss.adversarial}, set loss.bound=none",
            "loss.bound",
        )
    if loss.clip_target and loss.bound not in PAIR_BOUND_NAMES:
        yield DependentSettingError(
            "loss.clip_target needs a bound on pairs. Set loss.clip_target=none, or change loss.bound",
            "loss.clip_target",
        )
    if loss.clip_target and schedule.penalty_weight is not None:
        yield DependentSettingError(
            "schedule.penalty_weight and loss.clip_target both set the weight. Set loss.clip_target=none",
            "loss.clip_target",
            "schedule.penalty_weight",
        )
    configures_penalty = (
        loss.penalty_weight or loss.clip_target or schedule.penalty_weight or loss.penalty_every > 1
    )
    if loss.penalty == "none" and configures_penalty:
        yield DependentSettingError(
            "without a penalty there is no weight or interval. Set loss.penalty_weight=none "
            "loss.penalty_every=1 loss.clip_target=none schedule.penalty_weight=none",
            *("loss.penalty_weight", "loss.penalty_every", "loss.clip_target", "schedule.penalty_weight"),
        )
    if loss.bound == "none" and schedule.bound_scale:
        yield DependentSettingError(
            "schedule.bound_scale needs a bound. Set loss.bound, or schedule.bound_scale=none",
            "schedule.bound_scale",
        )
    if not train.augment and (
        train.augment_probability not in (1, "auto") or schedule.augment_probability is not None
    ):
        yield DependentSettingError(
            "augment_probability needs augmentations. List some in train.augment, or set "
            "train.augment_probability=1 schedule.augment_probability=none",
            *("train.augment_probability", "schedule.augment_probability"),
        )
    if train.augment_probability == "auto" and schedule.augment_probability is not None:
        yield DependentSettingError(
            "schedule.augment_probability needs a start value, but train.augment_probability is auto. "
            "Set train.augment_probability=0",
            "schedule.augment_probability",
        )

    final_values = schedule.model_dump(exclude={"images", "after"}, exclude_none=True)
    if final_values and not schedule.images:
        yield DependentSettingError(
            f"schedule.{min(final_values)} needs schedule.images, the length of the ramp in images",
            *(f"schedule.{name}" for name in final_values),
        )
    if not final_values and (schedule.images or schedule.after):
        yield DependentSettingError(
            "schedule.images and schedule.after need a final value. Set one, such as schedule.lr",
            "schedule.images",
            "schedule.after",
        )

    if sinkhorn.features != "pixels":
        if not loss.generator_weight or loss.generator_distance != "sinkhorn":
            yield (
                "sinkhorn.features is for the generator's Sinkhorn term. "
                "Set loss.generator_weight=1 loss.generator_distance=sinkhorn"
            )
        if group_size < 2 or batch_size * group_size > MAX_FEATURE_TRANSPORT_BATCH_SIZE**2:
            yield (
                f"sinkhorn.features needs groups of two images or more, and train.batch_size × "
                f"sinkhorn.group_size of at most {MAX_FEATURE_TRANSPORT_BATCH_SIZE}², "
                f"got {batch_size} × {group_size}"
            )
