"""Composes one random scene: the camera, a backdrop, and things that move or stand still."""

import math
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from caffe_compat.data.augment import log_uniform
from caffe_compat.data.scenes import Scene
from caffe_compat.data.synthetic import photos, shapes
from caffe_compat.data.synthetic.motion import Motion, about, heading, tilted
from caffe_compat.data.synthetic.render import Sprite
from caffe_compat.media import Array

Difficulty = Literal["rigid-2d", "rigid-3d", "non-rigid"]
TURN = 2 * math.pi


class SceneBuilder:
    """Fills `layers`, from back to front. Each source of `library` is drawn from equally often."""

    # As shares of the frame's side, from half a pixel to more than DIS can follow.
    speeds = (0.002, 0.13)
    still_camera = 0.25
    # The chance that the camera follows a thing.
    followed = 0.2

    def __init__(
        self,
        rng: np.random.Generator,
        size: tuple[int, int],
        library: Sequence[Sequence[Scene]],
        difficulty: Difficulty,
        effects: bool,
    ) -> None:
        self.rng, self.size, self.library, self.effects = rng, size, library, effects
        self.in_depth, self.bends = difficulty != "rigid-2d", difficulty == "non-rigid"
        self.extent, self.unit = np.array(size[::-1], float), math.sqrt(size[0] * size[1])
        self.speed = self.unit * log_uniform(rng, *self.speeds)
        self.camera = self._camera()
        self.layers: list[Sprite] = []
        self.owners = 0
        # The owners that move by themselves, unlike those that only parallax sets apart from the backdrop.
        self.moving: set[int] = set()
        shadow_offset = heading(rng.uniform(0, TURN)) * self.unit * rng.uniform(0.02, 0.2)
        self.sun = shadow_offset.astype(int) if effects and self.chance(0.3) else None
        self.palette = [self._any_picture() for _ in range(rng.integers(1, 4))]

        self._add_things()
        if effects and self.chance(0.12):
            self._add_haze()

    def _add_things(self) -> None:
        rng = self.rng
        self._add_backdrop()
        things = {self._add_solid: 4, self._add_figure: 3, self._add_cutout: 3, self._add_thin_parts: 2}
        shares = np.array(list(things.values())) / sum(things.values())
        count = rng.choice((0, 0, 1, 3, 5) if self.owners else (0, 1, 1, 1, 2, 2, 3, 4, 4, 5, 5, 7, 7, 10, 10))
        for _ in range(count):
            self.owners += 1
            centre, radius = self.extent * rng.uniform(0, 1, 2), self.unit * log_uniform(rng, 0.04, 0.42)
            list(things)[rng.choice(len(things), p=shares)](centre, radius)

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def _any_photo(self) -> Scene | None:
        if not self.library:
            return None
        source = self.library[int(self.rng.integers(len(self.library)))]
        return source[int(self.rng.integers(len(source)))]

    def _any_picture(self) -> Array:
        photo = self._any_photo()
        return photos.picture_of(photo) if photo and self.chance(0.93) else photos.pattern(self.rng)

    def _any_texture(self, size: Sequence[int]) -> Array:
        return photos.texture(self.rng, self.palette[self.rng.integers(len(self.palette))], size)

    def _shift(self, speed: float) -> Array:
        return heading(self.rng.uniform(0, TURN)) * speed * min(self.rng.lognormal(0, 0.6), 3)

    def _camera(self) -> Motion:
        """The motion of the backdrop. Sets `parallax`, the further shift of the nearest things that stand still."""
        rng, self.parallax = self.rng, np.zeros(2)
        if self.chance(self.still_camera):
            return Motion()
        speed = self.speed * log_uniform(rng, 0.1, 1.3)
        turn, zoom = rng.laplace(0, 0.25 * speed / self.unit, 2).clip(-0.12, 0.12)
        matrix = about(self.extent * rng.uniform(0, 1, 2), self._shift(speed), turn, math.exp(zoom))
        if not (self.in_depth and self.chance(0.6)):
            return Motion(matrix)
        self.parallax = self._shift(self.speed) * (1, 0.5)
        horizon = self.size[0] * rng.uniform(0.1, 0.75)
        ground = (self.parallax / (self.size[0] - horizon)).clip(-0.2, 0.2) if self.chance(0.6) else None
        motion = Motion(matrix, horizon=horizon, ground=ground)
        return motion.bent(rng, self.unit / 2, self.speed / 3) if self.chance(0.3) else motion  # uneven land

    def _motion(self, centre: Array, radius: float, still: float = 0.22) -> Motion:
        """A thing's motion. With the chance `still` it has none of its own."""
        rng = self.rng
        if self.chance(still):
            if self.chance(0.5):
                return self.camera  # as if painted on the backdrop
            if self.camera.ground is not None and self.chance(0.6):
                return self.camera.rigid_at(centre + np.array([0, radius]))
            return Motion(self.camera.matrix).after(about(centre, self.parallax * rng.uniform(0.2, 1.5)))
        self.moving.add(self.owners)
        spin = min(0.3 * self.speed / max(radius, 20), 0.09)
        turn, zoom, squeeze = rng.normal(0, (spin, spin / 2, spin / 2)).clip(-0.2, 0.2)
        own = about(centre, self._shift(self.speed), turn, np.exp(zoom + self.in_depth * np.array([squeeze, -squeeze])))
        if self.in_depth:
            own = own @ tilted(centre, rng.normal(0, spin / 4, 2) / max(radius, self.unit / 3))
        motion = Motion(self.camera.matrix @ own)
        if self.chance(self.followed) and not np.array_equal(self.camera.matrix, np.eye(3)):
            motion = Motion(about(centre, self._shift(self.speed / 4), turn))  # the camera follows it
        return motion.bent(rng, radius, self.speed / 2) if self.bends and self.chance(0.7) else motion

    def _defocus(self, probability: float) -> float:
        return log_uniform(self.rng, 0.6, 3) if self.effects and self.chance(probability) else 0.0

    def _add(self, color: Array, mask: Array, corner: Array, motion: Motion, defocus: float = 0) -> None:
        pixels = cv2.cvtColor(color, cv2.COLOR_RGB2RGBA)
        pixels[..., 3] = mask
        self.layers.append(Sprite(pixels, corner, motion, self.owners, defocus))

    def _add_backdrop(self, in_pieces: float = 0.65) -> None:
        """With the chance `in_pieces`, the regions of a photograph that has any are things of their own."""
        rng, margin = self.rng, min(math.ceil(self.speed), min(self.size) // 8)
        size, corner = (self.size[0] + 2 * margin, self.size[1] + 2 * margin), np.array([-margin, -margin])
        photo = self._any_photo() if self.chance(0.9) else None
        picture = photos.picture_of(photo) if photo else photos.pattern(rng)
        if self.chance(0.5):
            self.palette.append(picture)  # things that look like their surroundings
        fit = np.divide(size, picture.shape[:2])
        matrix = photos.view(rng, picture.shape, size, math.sqrt(fit.max() * fit.mean()) * log_uniform(rng, 0.95, 1.6))
        color, whole = photos.warped(picture, matrix, size), np.full(size, 255, np.uint8)
        if photo and (annotators := photos.regions_of(photo)) and self.chance(in_pieces):
            regions = photos.warped(annotators[rng.integers(len(annotators))], matrix, size, cv2.INTER_NEAREST)
            self._add_photo_in_pieces(color, cv2.medianBlur(regions, 3), corner)
            return
        if self.chance(0.3):
            color = self._as_road(color)
        self._add(color, whole, corner, self.camera, self._defocus(0.25))

    def _add_photo_in_pieces(self, color: Array, regions: Array, corner: Array) -> None:
        """The first frame is the photograph itself, so only motion tells which of its real outlines move."""
        rim = np.concatenate([regions[0], regions[:, 0], regions[:, -1], regions[-1, ::3]])
        areas = np.bincount(regions[::4, ::4].ravel(), minlength=256) * 16
        on_rim = np.bincount(rim, minlength=256) / np.sqrt(areas + 1)
        present = [region for region in np.argsort(-on_rim * areas) if areas[region] > 60]
        inner = [region for region in present[1:] if on_rim[region] < 1.2 or len(present) == 2]
        if inner and self.chance(0.5):
            groups = [inner]  # together they are mostly the photograph's subject
        else:
            groups = [[region] for region in present[1:] if self.chance(0.6 if region in inner else 0.3)][:8]
        masks = [cv2.LUT(regions, 255 * np.isin(np.arange(256), group).astype(np.uint8)) for group in groups]

        behind, other = color.copy(), cv2.flip(color, -1 if self.chance(0.3) else 1)
        for mask in masks:
            cv2.copyTo(other, cv2.erode(mask, np.ones((3, 3), np.uint8)), behind)
        self._add(behind, np.full_like(regions, 255), corner, self.camera, self._defocus(0.1))
        for mask in masks:
            self.owners += 1
            self._add_piece(color, mask, corner, still=0.15)

    def _add_piece(self, color: Array, mask: Array, corner: Array, still: float) -> None:
        """The part of a picture under a mask, as one thing."""
        x, y, width, height = cv2.boundingRect(mask)
        if width:
            edge = [shapes.MARGIN] * 4
            color = cv2.copyMakeBorder(color, *edge, cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
            mask = cv2.copyMakeBorder(mask, *edge, cv2.BORDER_CONSTANT, value=0)  # type: ignore[call-overload]
            box = np.s_[y : y + height + 2 * shapes.MARGIN, x : x + width + 2 * shapes.MARGIN]
            corner = corner + np.array([x, y])
            motion = self._motion(corner + np.array([width, height]) / 2, (width + height) / 4, still)
            self._add(color[box], shapes.softened(mask[box]), corner - shapes.MARGIN, motion)
            if self.sun is not None and self.chance(0.5):
                self.layers.insert(-1, self._shadow(self.layers[-1], self.sun))

    def _as_road(self, color: Array) -> Array:
        """Dull ground or wall, mostly with bright, sharp markings: strong edges that are no boundaries."""
        rng = self.rng
        contrast = log_uniform(rng, 0.015, 0.6)
        shading = photos.clouds(rng, color.shape, self.unit * rng.uniform(0.3, 1.5)) * rng.uniform(0, 15)
        grain = photos.clouds(rng, color.shape, rng.uniform(1, 4)) * log_uniform(rng, 0.2, 5)
        ground = color * np.float32(contrast) + (rng.uniform(30, 210) * (1 - contrast) + shading + grain)
        color = ground.clip(0, 255).astype(np.uint8)
        paint = np.multiply(rng.uniform(170, 255), (1, 1, 0.3 if self.chance(0.25) else 1)).tolist()
        angle, width = rng.uniform(0, TURN), round(log_uniform(rng, 2, 14))
        for _ in range(rng.choice((0, 0, 2, 3, 5, 8))):
            start, length = self.extent * rng.uniform(0, 1, 2), self.unit * log_uniform(rng, 0.08, 1.5)
            along = heading(angle + rng.normal(0, 0.15) + self.chance(0.25) * TURN / 4) * length
            for dash in (-4, -2, 0, 2, 4) if length < self.unit / 4 else (0,):
                ends = [(start + along * (dash + end)).astype(int).tolist() for end in (-0.5, 0.5)]
                cv2.line(color, ends[0], ends[1], paint, width, cv2.LINE_AA)
        return color

    def _add_parts(self, parts: list[tuple[list[Array], Motion]], holes: Sequence[Array] = ()) -> None:
        """Drawn parts of one thing, which mostly share one look."""
        rng, defocus, first = self.rng, self._defocus(0.1), len(self.layers)
        skin = self._skin()
        for polygons, motion in parts:
            if drawn := shapes.rasterize(polygons, list(holes), self.size):
                mask, corner = drawn
                skin = self._skin() if self.chance(0.2) else skin
                color = photos.warped(skin, about((0, 0), rng.uniform(-20, 20, 2) - corner)[:2], mask.shape)
                self._add(self._shaded(color, mask) if self.chance(0.6) else color, mask, corner, motion, defocus)
        if self.sun is not None:
            self.layers[first:first] = [self._shadow(layer, self.sun) for layer in self.layers[first:]]

    def _skin(self) -> Array:
        skin = self._any_texture((self.size[0] // 2 + 1, self.size[1] // 2 + 1))
        if self.chance(0.3):  # nearly plain, like paintwork, skin or cloth
            plain = np.add(cv2.mean(skin)[:3], self.rng.normal(0, 45) + self.rng.normal(0, 12, 3)).clip(5, 250)
            contrast = log_uniform(self.rng, 0.03, 0.5)
            skin = cv2.transform(skin, np.column_stack([contrast * np.eye(3), (1 - contrast) * plain]))
        return skin

    def _shaded(self, color: Array, mask: Array) -> Array:
        """Light from one side, as on a rounded body."""
        width = max(3, int(min(mask.shape) * self.rng.uniform(0.1, 0.4)))
        anchor = self.rng.integers(width, size=2).tolist()
        roundness = cv2.blur(mask, (width, width), anchor=anchor, borderType=cv2.BORDER_CONSTANT)
        depth = self.rng.uniform(0.1, 0.7)
        light = cv2.convertScaleAbs(roundness, alpha=depth, beta=255 * (1 - depth))
        return cv2.multiply(color, cv2.cvtColor(light, cv2.COLOR_GRAY2RGB), scale=(1 + depth / 4) / 255)

    def _shadow(self, caster: Sprite, sun: Array) -> Sprite:
        pixels = np.zeros_like(caster.pixels)
        pixels[..., 3] = cv2.convertScaleAbs(caster.pixels[..., 3], alpha=self.rng.uniform(0.15, 0.6))
        return Sprite(pixels, caster.corner + sun, caster.motion, None, log_uniform(self.rng, 0.8, 3))

    def _add_solid(self, centre: Array, radius: float) -> None:
        rng, kinds = self.rng, (shapes.blob, shapes.blob, shapes.polygon, shapes.box)

        def outline(offset: float, scale: float) -> Array:
            return kinds[rng.integers(len(kinds))](rng, centre + rng.normal(0, offset * radius, 2), scale * radius)

        outlines = [outline(0, 1)] + [outline(0.6, 0.5) for _ in range(rng.choice((0, 0, 1, 3)))]
        holes = [outline(0.4, rng.uniform(0.1, 0.35)) for _ in range(rng.choice((0, 0, 0, 1, 3)))]
        self._add_parts([(outlines, self._motion(centre, radius))], holes)

    def _add_figure(self, centre: Array, radius: float) -> None:
        """A body with jointed limbs, and perhaps hair."""
        rng, body = self.rng, self._motion(centre, radius, still=0.12)
        jointed = self.bends and body is not self.camera
        parts = [([shapes.blob(rng, centre, radius * 0.55)], body)]
        for _ in range(rng.integers(2, 6)):
            angle, motion = rng.uniform(0, TURN), body
            joint = centre + heading(angle) * radius * 0.35
            width, limb = radius * log_uniform(rng, 0.04, 0.24) + 1, []
            for _ in range(rng.integers(1, 4)):
                angle, length = angle + rng.normal(0, 0.9), radius * rng.uniform(0.4, 0.95)
                swing = np.clip(rng.normal(0, 0.8 * self.speed / length), -0.16, 0.16)
                motion = motion.after(about(joint, turn=swing * jointed))
                limb.append(([shapes.stroke(joint, angle, length, (width, 0.75 * width))], motion))
                joint, width = joint + heading(angle) * length, 0.75 * width
            parts = limb + parts if self.chance(0.4) else parts + limb
        if self.chance(0.25):
            angle, roots = rng.uniform(0, TURN), centre + rng.normal(0, radius / 5, (rng.integers(4, 20), 2))
            hair = [self._strand(root, angle + rng.normal(0, 0.3), radius, rng.uniform(1, 4)) for root in roots]
            parts.append((hair, body.after(about(centre, turn=jointed * rng.normal(0, 0.04)))))
        self._add_parts(parts)

    def _strand(self, root: Array, angle: float, length: float, width: float) -> Array:
        return shapes.stroke(root, angle, length * self.rng.uniform(0.5, 1.2), (width, 0.5), self.rng.normal(0, 0.8))

    def _add_thin_parts(self, centre: Array, radius: float) -> None:
        """Poles, a fence, twigs or debris."""
        rng, kind = self.rng, self.rng.random()
        angle = TURN / 4 + rng.normal(0, 0.1) if self.chance(0.5) else rng.uniform(0, TURN)
        width, count = self.unit * log_uniform(rng, 0.002, 0.025), rng.choice((1, 1, 2, 3, 6))
        if kind < 0.55:
            gap, length = heading(angle + TURN / 4) * (4 * width + radius * rng.uniform(0.1, 0.6)), 5 * radius
            start = centre - heading(angle) * length / 2
            outlines = [shapes.stroke(start + gap * index, angle, length, (width, width)) for index in range(count)]
        elif kind < 0.8:
            outlines = [self._strand(centre, angle + rng.normal(0, 0.7), 2 * radius, width) for _ in range(count + 2)]
        else:
            for spot in centre + rng.normal(0, radius, (count + 2, 2)):
                self.owners += 1
                self._add_parts([([shapes.polygon(rng, spot, 2 * width + 2)], self._motion(spot, 20))])
            return
        self._add_parts([(outlines, self._motion(centre, 2 * radius, still=0.35))])

    def _add_cutout(self, centre: Array, radius: float, own_look: float = 0.75) -> None:
        """An outlined region of another photograph, with the chance `own_look` in that photograph's colours."""
        rng = self.rng
        photo = next((each for each in (self._any_photo() for _ in range(4)) if each and each.objects), None)
        if not photo or not (annotators := photos.regions_of(photo)):
            return self._add_solid(centre, radius)
        regions = annotators[rng.integers(len(annotators))]
        outer = np.concatenate([regions[0], regions[:, 0], regions[:, -1]])
        mask = cv2.LUT(regions, 255 * (np.bincount(outer, minlength=256) < len(outer) / 6).astype(np.uint8))
        x, y, width, height = cv2.boundingRect(mask)
        if min(width, height) < 24:
            return self._add_figure(centre, radius)
        zoom = min(3.2 * radius / max(width, height), 2.5)
        side = math.ceil(zoom * math.hypot(width, height)) + 1
        middle = np.array([x + width / 2, y + height / 2])
        matrix = about(middle, side / 2 - middle, rng.normal(0, 0.5), (zoom * rng.choice((-1, 1)), zoom))[:2]
        color = photos.warped(photos.picture_of(photo), matrix, (side, side)) if self.chance(own_look) else None
        mask = cv2.warpAffine(mask, matrix, (side, side))
        color = self._any_texture((side, side)) if color is None else color
        return self._add_piece(color, mask, (centre - side / 2).astype(int), still=0.22)

    def _add_haze(self) -> None:
        """Smoke, fog or a patch of light that drifts over everything."""
        rng, size = self.rng, (self.size[0] * 3 // 2, self.size[1] * 3 // 2)
        small = (size[0] // 4 + 1, size[1] // 4 + 1)
        density = sum(photos.clouds(rng, small, self.unit / parts + 1) / parts for parts in (8, 20, 60)) * 8
        pixels = np.empty((*small, 4), np.uint8)
        pixels[..., :3] = (rng.choice((20, 150, 235)) + rng.normal(0, 10, 3)).clip(0, 255)
        pixels[..., 3:] = np.clip((density + 0.6) * rng.uniform(15, 70), 0, 190)
        motion = self.camera.after(about((0, 0), self._shift(self.speed / 2)))
        self.layers.append(Sprite(cv2.resize(pixels, size[::-1]), (-self.extent / 4).astype(int), motion, None))
