"""Teacher models that run in transformers. Each maps one frame, uint8 [height, width, 3], to an array."""

import contextlib
import importlib
import importlib.util
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import safetensors
from PIL import Image

from latentvla_jax.data.teachers import TEACHER_CLASSES
from latentvla_jax.utils.cache import compute_digest
from latentvla_jax.utils.errors import InputError, add_error_context
from latentvla_jax.weights.model_directory import ModelDirectory

Size = tuple[int, int]  # width, height

_NEED_TORCHVISION = ("zoedepth", "depth_pro")  # ZoeDepth's processor loads without it, and fails on the first frame.
_SAM_THRESHOLD = 0.5  # Threshold for both instance scores and masks.
_SAM_PROMPT_TOKENS = 32


class _Teacher:
    """A model loaded only from safetensors. `fingerprint` depends on its class and weights."""

    def __init__(self, location: str, model_class: str, module: str = "transformers") -> None:
        self.name, self._lock = ModelDirectory(location).name, threading.Lock()
        with self._wrap_load_errors():
            import torch

            model, report = getattr(importlib.import_module(module), model_class).from_pretrained(
                self.name, trust_remote_code=False, use_safetensors=True, dtype=torch.float32, output_loading_info=True
            )
        # Classifiers are saved without the pooler, which nothing here reads.
        if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(f"Incomplete {type(model).__name__} checkpoint: no weights for {missing[0]}.")
        tensor_summaries = (
            repr((name, weights.shape, weights.flatten()[:16].tolist()))
            for name, weights in sorted(model.state_dict().items())
            if "pooler" not in name
        )
        self.fingerprint = compute_digest(type(model).__name__, *tensor_summaries)[:16]
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")

    @contextlib.contextmanager
    def _wrap_load_errors(self) -> Iterator[Any]:
        try:
            import transformers

            yield transformers
        except ImportError as error:
            raise InputError(
                f"Teacher models require: pip install 'latentvla-jax[peer]'. {str(error).strip()}"
            ) from error
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InputError(f"The model cannot be loaded: {error}") from error

    @contextlib.contextmanager
    def _enter_inference(self) -> Iterator[None]:
        import torch

        # The lock serializes accelerator access.
        with self._lock, torch.inference_mode(), add_error_context(self.name):
            yield

    def _read_normalization(self) -> None:
        """Reads the image mean and std.

        The image processor itself is not used: most crop, and many need torchvision.
        """
        with self._wrap_load_errors() as transformers:
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(self.name)
        normalizes = settings.get("do_normalize") is not False
        if normalizes and not (settings.get("image_mean") and settings.get("image_std")):
            raise InputError("The image processor's config has no image_mean and image_std.")
        self._mean: Any = settings["image_mean"] if normalizes else 0
        self._std: Any = settings["image_std"] if normalizes else 1

    def _preprocess_frame(self, frame: np.ndarray, size: Size, resampling: Image.Resampling) -> Any:
        """Returns the resized and normalized `frame` as [1, 3, height, width] on the model's device."""
        import torch

        pixels = (np.asarray(Image.fromarray(frame).resize(size, resampling)) / 255 - self._mean) / self._std
        return torch.from_numpy(pixels.astype(np.float32).transpose(2, 0, 1)[None]).to(self.model.device)


class FeatureTeacher(_Teacher):
    """The last layer of a vision model, as float32 [rows, columns, channels].

    The whole frame is resized to the multiple of the model's stride that is nearest to `size`.
    """

    def __init__(self, location: str, size: Size) -> None:
        super().__init__(location, "AutoModel")
        self.model = getattr(self.model, "vision_model", self.model)  # CLIP and SigLIP have a text tower too.
        arguments, config = inspect.signature(self.model.forward).parameters, self.model.config
        if "pixel_values" not in arguments:
            raise InputError(f"{type(self.model).__name__} is not a vision model.")
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        self._read_normalization()
        # Each stage of a pyramid, such as Swin, halves the grid. Convolutional networks return a grid themselves.
        downsample_count = len(getattr(config, "depths", [0])) - 1
        stride = np.broadcast_to(getattr(config, "patch_size", 4), 2) << downsample_count
        self._grid = np.maximum(np.round(size[::-1] / stride), 1).astype(int).tolist()
        self._size = (self._grid * stride).tolist()[::-1]
        self._register_count = getattr(config, "num_register_tokens", 0)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        pixels = self._preprocess_frame(frame, self._size, Image.Resampling.BICUBIC)
        with self._enter_inference():
            try:
                states = self.model(pixel_values=pixels, **self._options).last_hidden_state
            except (ValueError, TypeError, AttributeError) as error:
                raise InputError(
                    f"The model returns no features for a {'x'.join(map(str, self._size))} frame: {error}"
                ) from error
            states = states[0].cpu().numpy()
            if states.ndim == 3:
                return states.transpose(1, 2, 0)
            rows, columns = self._grid
            # Registers and up to two class tokens precede the patches: DeiT has two, SigLIP none.
            if len(states) - rows * columns - self._register_count not in (0, 1, 2):
                raise InputError(f"The model's {len(states)} tokens are not a grid of {rows} x {columns} patches.")
            return states[-rows * columns :].reshape(rows, columns, -1)


class SegmentationTeacher(_Teacher):
    """SAM 3 segmentation by class name, as uint8 [height, width] of `size`. Later classes overwrite earlier ones."""

    def __init__(self, location: str, size: Size) -> None:
        # The top-level export requires torchvision, which the model uses only for box prompts.
        super().__init__(location, "Sam3Model", "transformers.models.sam3.modeling_sam3")
        self._read_normalization()
        with self._wrap_load_errors() as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
        self._shape, self._prompts = size[::-1], []
        self._size = np.broadcast_to(self.model.config.image_size, 2).tolist()[::-1]
        with self._enter_inference():
            for name in TEACHER_CLASSES[1:]:
                text = tokenizer(name, padding="max_length", max_length=_SAM_PROMPT_TOKENS, return_tensors="pt")
                ids, mask = (text[key].to(self.model.device) for key in ("input_ids", "attention_mask"))
                self._prompts.append({"text_embeds": self.model.get_text_features(ids, mask), "attention_mask": mask})

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        import torch

        labels = np.zeros(self._shape, np.uint8)
        pixels = self._preprocess_frame(frame, self._size, Image.Resampling.BILINEAR)
        with self._enter_inference():
            vision_features = self.model.get_vision_features(pixel_values=pixels)
            for label, prompt in enumerate(self._prompts, start=1):
                outputs = self.model(vision_embeds=vision_features, **prompt)
                is_confident = (outputs.pred_logits.sigmoid() * outputs.presence_logits.sigmoid())[0] > _SAM_THRESHOLD
                if is_confident.any():
                    masks = torch.nn.functional.interpolate(
                        outputs.pred_masks[:, is_confident].sigmoid(), self._shape, mode="bilinear"
                    )
                    labels[(masks[0] > _SAM_THRESHOLD).any(dim=0).cpu().numpy()] = label
        return labels


def _is_metric(config: Any) -> bool:
    match config.model_type:
        case "depth_anything":
            return config.depth_estimation_type == "metric"
        case "depth_pro":  # Metric scale requires the focal length, which only this head predicts.
            return config.use_fov_model
    return config.model_type in ("zoedepth", "glpn")


class DepthTeacher(_Teacher):
    """Metric depth in meters, as float32 [height, width] of the frame. Invalid predictions are 0."""

    def __init__(self, location: str) -> None:
        super().__init__(location, "AutoModelForDepthEstimation")
        if not _is_metric(self.model.config):
            raise InputError(
                "The loss needs metric depth, but the model's is relative or of unknown scale. Use a metric Depth "
                "Anything V2, ZoeDepth, GLPN or Depth Pro, or pass precomputed arrays with --teacher_arrays."
            )
        if self.model.config.model_type in _NEED_TORCHVISION and not importlib.util.find_spec("torchvision"):
            raise InputError("This depth model requires: pip install torchvision.")
        with self._wrap_load_errors() as transformers:
            self._processor = transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        pixels = self._processor(images=Image.fromarray(frame), return_tensors="pt").pixel_values
        postprocess, sizes = self._processor.post_process_depth_estimation, [frame.shape[:2]]
        # ZoeDepth's processor pads its input, and needs the source sizes to remove the padding.
        padding_options = {"source_sizes": sizes} if "source_sizes" in inspect.signature(postprocess).parameters else {}
        with self._enter_inference():
            (result,) = postprocess(
                self.model(pixel_values=pixels.to(self.model.device)), target_sizes=sizes, **padding_options
            )
            depth = result["predicted_depth"].cpu().numpy()
        return np.where(np.isfinite(depth) & (depth > 0), depth, np.float32(0))
