"""Shops' exports in which a product has several rows: for its further photos, and for variants such as sizes.

A variant's cells go to its own photo, or else to all of the product's, which then have a list of the values.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from tern.data.columns import plain_name
from tern.data.layout.field_names import HANDLE_NAMES, PRODUCT_TITLE_NAMES

Cells = dict[str, Any]  # one row's values by column

_OF_THE_PHOTO = re.compile(r"image|img|photo|picture|thumbnail|^alt(text)?$|^(position|width|height)$")
_OF_THE_VARIANT = re.compile(r"variant|option\d*value")


@dataclass(frozen=True, kw_only=True)
class ContinuedProducts:
    """As Shopify writes them: a product has one row with its title. The others repeat its handle."""

    handle: str  # these four name columns
    title: str
    photo: str
    variant_photo: str | None
    product_columns: tuple[str, ...]  # those that only a row with a title fills
    variant_columns: tuple[str, ...]
    variants_have_ids: bool  # each is then an item of its own

    def describe(self) -> str:
        return f"a row without {self.title} continues the product of its {self.handle}"

    def join(self, rows: Sequence[Cells]) -> list[Cells]:
        """Complete the rows that have a photo. Returns those without one whose cells they were given."""
        products = defaultdict(list)
        for row in sorted(rows, key=lambda row: not row.get(self.title)):
            products[row.get(self.handle)].append(row)
        joined = []
        for handle, product in products.items():
            if handle and product[0].get(self.title):
                joined += self._join_product(product)
        return joined

    def _join_product(self, rows: list[Cells]) -> list[Cells]:
        """The first of the `rows` has the title."""
        first = dict(rows[0])
        variants = [row for row in rows if _fills_any(row, self.variant_columns)]
        by_variant_photo = {} if self.variants_have_ids else self._by_variant_photo(rows, variants)
        placed = {id(variant) for named in by_variant_photo.values() for variant in named}
        unplaced = [row for row in variants if id(row) not in placed]
        without_photo = [] if self.variants_have_ids else [row for row in unplaced if not row.get(self.photo)]
        new_cells = []
        seen = set()
        for row in rows:
            photo = _without_query(row.get(self.photo))
            if not photo or photo in seen:  # a repeated photo's rows are merged later, as in any table
                continue
            seen.add(photo)
            shown = list(by_variant_photo.get(photo, ()))
            if id(row) not in placed and _fills_any(row, self.variant_columns):
                shown.append(row)
            shown = shown or (variants if placed else [first])
            cells = _values_by_column(shown + without_photo, self.variant_columns)
            cells |= {name: first.get(name) for name in self.product_columns if _is_empty(row.get(name))}
            new_cells.append((row, cells))
        for row, cells in new_cells:  # only now, since one photo's row may hold the variant of another
            row.update(cells)
        return [row for row in variants if new_cells and not self.variants_have_ids and not row.get(self.photo)]

    def _by_variant_photo(self, rows: list[Cells], variants: list[Cells]) -> dict[str, list[Cells]]:
        """The variants that name their photo. It need not be the one in their row, which is just the product's next."""
        if not self.variant_photo:
            return {}
        listed = {_without_query(row.get(self.photo)) for row in rows} - {""}
        named = defaultdict(list)
        for row in variants:
            photo = _without_query(row.get(self.variant_photo))
            if photo and photo not in listed and not row.get(self.photo):
                row[self.photo] = row[self.variant_photo]
                listed.add(photo)
            if photo in listed:
                named[photo].append(row)
                row[self.variant_photo] = ""
        return named


@dataclass(frozen=True, kw_only=True)
class Variations:
    """As WooCommerce writes them: a variation's row names its parent, by that one's SKU or as id:11."""

    photo: str
    columns: tuple[str, ...]  # those in which a parent's empty cell takes its variations' values

    def describe(self) -> str:
        return "a row with a Parent fills that product's empty cells"

    def join(self, rows: Sequence[Cells]) -> list[Cells]:
        """Complete the parents that have photos. Returns their variations that have none."""
        variations = defaultdict(list)
        for row in rows:
            if row.get("Parent"):
                variations[str(row["Parent"])].append(row)
        joined = []
        for row in rows:
            children = [*variations.get(str(row.get("SKU")), ()), *variations.get(f"id:{row.get('ID')}", ())]
            if children and row.get(self.photo):
                row.update(_values_by_column(children, [name for name in self.columns if _is_empty(row.get(name))]))
                joined += [child for child in children if not child.get(self.photo)]
        return joined


ProductRows = ContinuedProducts | Variations


def detect_product_rows(
    names: Sequence[str], rows: Sequence[Cells], photo: str, ids: Collection[str], texts: Collection[str]
) -> ProductRows | None:
    """None unless some product has several rows. No row takes another's `ids`, nor a variant's captions (`texts`)."""
    if photo not in names:  # a JMESPath
        return None
    unshared = {photo, *ids}
    columns = [name for name in names if name not in unshared and not _OF_THE_PHOTO.search(plain_name(name))]
    if not ids and any(row.get("Parent") and "variation" in str(row.get("Type")) for row in rows):
        return Variations(photo=photo, columns=tuple(name for name in columns if name not in ("Parent", *texts)))
    by_plain_name = {plain_name(name): name for name in reversed(names)}
    handle = next((by_plain_name[name] for name in HANDLE_NAMES if name in by_plain_name), None)
    # Beside a mere id, an empty caption is just that.
    titles = (*PRODUCT_TITLE_NAMES, "caption") if "handle" in str(handle).lower() else PRODUCT_TITLE_NAMES
    title = next((by_plain_name[name] for name in titles if name in by_plain_name), None)
    if not handle or not title or handle == photo or not all(isinstance(row.get(handle) or "", str) for row in rows):
        return None
    titled = {(row[handle], str(row[title])) for row in rows if row.get(handle) and row.get(title)}
    handles = {product for product, _ in titled}
    further = [row for row in rows if row.get(handle) in handles and not row.get(title)]
    if len(handles) < len(titled) or not further:
        return None
    # A variant's empty cell, such as a sale's price, is its own where other variants fill that column.
    filled = {name for row in further for name, value in row.items() if not _is_empty(value)}
    columns = [name for name in columns if name != handle]
    of_variants = {name for name in columns if name in filled or _OF_THE_VARIANT.match(plain_name(name))}
    variant_photos = [name for name in names if re.match("variant(image|photo)(url|src)?$", plain_name(name))]
    return ContinuedProducts(
        handle=handle,
        title=title,
        photo=photo,
        variant_photo=next((name for name in variant_photos if name != photo), None),
        product_columns=tuple(name for name in columns if name not in of_variants or name in texts),
        variant_columns=tuple(name for name in columns if name in of_variants and name not in texts),
        variants_have_ids=bool(ids),
    )


def _values_by_column(rows: Sequence[Cells], names: Sequence[str]) -> Cells:
    """In each column, the value that these rows have, or the list of their values if they differ."""
    cells = {}
    for name in names:
        values = list({str(row[name]): row[name] for row in rows if not _is_empty(row.get(name))}.values())
        cells[name] = values if len(values) > 1 else next(iter(values), "")
    return cells


def _without_query(photo: object) -> str:
    """Shopify ends a photo's URL with a version, which may differ between its columns."""
    return str(photo or "").partition("?v=")[0]


def _fills_any(row: Cells, names: Sequence[str]) -> bool:
    return not all(_is_empty(row.get(name)) for name in names)


def _is_empty(value: object) -> bool:
    return value is None or value == ""
