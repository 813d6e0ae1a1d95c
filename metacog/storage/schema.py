"""The types and limits of run.json, which may be damaged or come from someone else."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from metacog.config.sweep import MAX_CELL_COUNT, MAX_COHORT_SIZE, MAX_NETWORK_COUNT, MAX_SEED


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)
    __pydantic_extra__: dict[str, JsonValue]  # which limits their depth


class ModelSchema(_Schema):
    class_path: Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]


class SettingsSchema(_Schema):
    model: ModelSchema
    cohort: Annotated[int, Field(ge=1, le=MAX_COHORT_SIZE)]


class CellSchema(_Schema):
    id: Annotated[int, Field(ge=0, le=MAX_NETWORK_COUNT)]
    labels: dict[str, str | int | float | bool]
    settings: SettingsSchema
    algorithm: str
    step_unit: str
    headline: list[str]
    published: dict[str, float]
    code: dict[str, JsonValue] = Field(default_factory=dict)
    seeds_without_source: list[int] = Field(default_factory=list)


class InvocationSchema(_Schema):
    seconds: float | None = None
    device: str
    versions: dict[str, str]


class SourceFileSchema(_Schema):
    file: str
    sha256: str
    options: str
    population: str | None
    columns: dict[str, str]
    conditions: list[str]
    levels: int
    excluded_count: int
    notes: list[str]


class HeaderSchema(_Schema):
    name: str
    description: str
    source: str | None
    invocations: list[InvocationSchema]


class ImportSchema(HeaderSchema):
    """The manifest of a directory that `lightning import` or `lightning fit` wrote."""

    format: Annotated[int, Field(ge=2)]
    imported: SourceFileSchema


class ManifestSchema(HeaderSchema):
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)]
    seeds: Annotated[int, Field(ge=1)]
    cells: Annotated[list[CellSchema], Field(min_length=1, max_length=MAX_CELL_COUNT)]

    @model_validator(mode="after")
    def check_size(self) -> Self:
        if len(self.cells) * self.seeds > MAX_NETWORK_COUNT:
            raise ValueError(f"cells × seeds must be at most {MAX_NETWORK_COUNT:,}")
        return self
