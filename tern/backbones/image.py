"""The base class of image backbones: networks that turn photos into region features."""

from collections.abc import Callable, Sequence

from PIL import Image
from torch import Tensor, nn

from tern.data.batches import ImageBatch
from tern.io.photo_workers import InputSize
from tern.runtime.targets import Recordable

PhotoTransform = Callable[[Image.Image], dict[str, Tensor]]


class ImageBackbone(Recordable, nn.Module):
    """Turns photos into regions. A subclass sets `width`, and writes `preprocess` and `forward`."""

    width: int  # of a region's features
    has_boxes = False  # whether `forward` gives each region's box
    has_whole = False  # whether `forward` gives a vector of the whole image
    input_size: InputSize | None = None  # where it is known, a larger photo is scaled down before `preprocess`
    needs_fp32 = False  # True if it must not run in a lower precision
    is_traceable = False  # whether it has a `traceable_forward`, and so can be exported to ONNX
    # Optionally, `preprocess` as a small picklable object. A worker process is then sent that, and not the backbone.
    photo_transform: PhotoTransform | None = None

    def preprocess(self, photo: Image.Image) -> dict[str, Tensor]:
        """The tensors that `forward` needs for one RGB photo. It runs on the CPU, in any thread or process."""
        if self.photo_transform is None:
            raise NotImplementedError
        return self.photo_transform(photo)

    def forward(self, photos: Sequence[dict[str, Tensor]]) -> ImageBatch:
        """The regions of preprocessed photos."""
        raise NotImplementedError

    def traceable_forward(self, photos: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`preprocess` and `forward` in tensor operations alone, which an ONNX graph can hold.

        `photos` are uint8 [photos, height, width, 3], padded below and to the right of their own heights and widths,
        `sizes`, [photos, 2]. Returns features, [photos, regions, width], boxes, [photos, regions, 4], and the whole
        images' vectors, [photos, width].
        """
        raise NotImplementedError

    def check(self) -> None:
        """Refuse a network whose output would be misread. Called once, before it fills a store."""

    @property
    def network(self) -> "ImageBackbone":
        """The backbone that actually encodes photos: this one, unless it is a proxy for one loaded on demand."""
        return self
