"""A posterior as one safetensors file: arrays, and a JSON description. No pickle.

docs/saved-files.md describes the format.
"""

import json
import os
import re
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from scipy import sparse

from bayesclick.data.encoded import EncodedLog
from bayesclick.data.encoder import Encoder
from bayesclick.data.vocabulary import Vocabulary
from bayesclick.errors import DataError
from bayesclick.files import replacing
from bayesclick.inference.guide.draws import OwnSites, Samples
from bayesclick.inference.guide.drift import Drift
from bayesclick.inference.guide.gaussian import Guide
from bayesclick.inference.guide.rank_prior import UsualRanks
from bayesclick.inference.guide.sites import PairSites
from bayesclick.inference.guide.weights import Weights
from bayesclick.inference.memory.memory import Memory
from bayesclick.inference.program.base import Program
from bayesclick.inference.program.component import ComponentTerm, under
from bayesclick.inference.state import FitState

FORMAT_VERSION = 2
_ESTIMATES = re.compile(r"(shared|settled|recent|nuts)/(?!traits/)")  # a feature may be missing

Arrays = dict[str, np.ndarray]

# The format's keys, and the attribute that each one holds. A key never changes.
_GUIDE_ARRAYS = {
    "mean": "mean",
    "variance": "variance",
    "few": "dense",
    "root": "covariance_factor",
    "slope": "precision_mean",
    "exposure": "exposure",
}
_GUIDE_NUMBERS = {
    "exposed": "exposed",
    "usual_ranks": "usual_ranks",
    "pending": "pending",
    "anchor": "usual_rank_prior",
}
_PAIR_ARRAYS = {
    "keys": "keys",
    "counts": "counts",
    "slope": "precision_mean",
    "own": "local_precision",
}
_SAMPLE_ARRAYS = {"shared": "shared", "totals": "totals"}
_DRIFT_FIELDS = {"day": "day", "first_day": "first_day", "log_likelihoods": "log_likelihoods"}
_FIT_FIELDS = {
    "pages": "pages",
    "impressions": "impressions",
    "report": "report",
    "elbo": "elbo",
    "converged": "converged",
}


def _by_key(holder: object, table: dict[str, str], prefix: str = "") -> dict[str, Any]:
    return {prefix + key: getattr(holder, attribute) for key, attribute in table.items()}


def _by_attribute(stored: dict[str, Any], table: dict[str, str]) -> dict[str, Any]:
    return {attribute: stored[key] for key, attribute in table.items()}


def write(
    fit: FitState, path: str | os.PathLike[str], progress: dict[str, Any] | None = None
) -> None:
    """Save `fit`. An earlier file at `path` is replaced only once the new one is whole."""
    described, arrays = pack(fit)
    for name, values in arrays.items():
        if _ESTIMATES.match(name) and not np.isfinite(values).all():
            raise DataError(f"This posterior is not finite ({name}), so {path} was not written.")
    text = json.dumps(described | {"progress": progress or {}})
    header = {"bayesclick": str(FORMAT_VERSION), "fit": text, "crc32": _checksum(text, arrays)}
    with replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file(arrays, draft, header)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        draft.chmod(mode)


def checksum(fit: FitState) -> str:
    """A checksum of all that `write` would save, which tells one posterior from another."""
    described, arrays = pack(fit)
    return _checksum(json.dumps(described, sort_keys=True), arrays)


def read(
    path: str | os.PathLike[str], model: Program | None = None
) -> tuple[FitState, dict[str, Any]]:
    """The fit saved at `path`, and the progress of the run if the file is a checkpoint."""
    described, arrays = _open(path)
    return unpack(described, arrays, path, model), described["progress"]


def pack(fit: FitState) -> tuple[dict[str, Any], Arrays]:
    guide = fit.guide
    arrays = _by_key(guide, _GUIDE_ARRAYS, "shared/")
    arrays |= {
        "shared/keys": guide.weights.keys,
        **_pack_sparse("shared/curvature", guide.curvature),
    }
    arrays |= _pack_pairs("settled", guide.settled) | _pack_pairs("recent", guide.recent)
    arrays |= {f"ids/{k}": _pack_ids(v) for k, v in fit.encoder.vocabularies.items()}
    for name, rows in (("sample", fit.sample), ("backlog", fit.replay_buffer)):
        arrays |= {f"{name}/{k}": v for k, v in (rows.global_codes() if rows else {}).items()}
    arrays |= {f"model/{name}": values for name, values in fit.model.attachments().items()}
    for table, component in guide.components.items():
        arrays |= {f"parts/{table}/{name}": values for name, values in component.arrays().items()}
    about_draws, draws = _pack_draws(guide.samples, fit.model)
    arrays |= draws
    remembered, of_memory = fit.memory.pack() if len(fit.memory.seen.inputs) else (None, {})
    arrays |= {f"memory/{name}": values for name, values in of_memory.items()}
    arrays = {name: np.require(values, requirements="C") for name, values in arrays.items()}
    described = _by_key(fit, _FIT_FIELDS) | {
        "model": fit.model.describe(),
        "heads": [predictor.name for predictor in guide.predictors],
        "tables": list(guide.weights.terms),
        "precisions": guide.precisions,
        **_by_key(guide, _GUIDE_NUMBERS),
        "scalings": fit.encoder.scalings,
        **about_draws,
    }
    if guide.drift.day is not None:
        described["drift"] = _by_key(guide.drift, _DRIFT_FIELDS)
    return described | ({"memory": remembered} if remembered else {}), arrays


def unpack(
    described: dict[str, Any], arrays: Arrays, path: object, model: Program | None = None
) -> FitState:
    if model is None:
        model = Program.described(described["model"], under("model", arrays), path)
    else:  # it has the user's own code; whatever a fit settled comes from the file
        model = model.with_fields_of(described["model"]["settings"])
        given, saved = json.loads(json.dumps(model.describe())), described["model"]
        # A file has none of the settings that were added after it was written.
        given["settings"] = {name: given["settings"].get(name) for name in saved["settings"]}
        if given != saved:
            raise DataError(f"{path} was not fitted with {model!r}. Give the same settings.")
    declared = {predictor.name: predictor for predictor in model.predictors(("click", "satisfied"))}
    terms = {
        predictor.table(term): term for predictor in declared.values() for term in predictor.terms
    }
    if unknown := set(described["precisions"]) - {*terms, *declared}:
        raise DataError(f"{path} has weights that {model!r} no longer has: {sorted(unknown)}.")
    predictors = tuple(declared[name] for name in described["heads"])
    shared: dict[str, Any] = under("shared", arrays)
    local = sum(predictor.local for predictor in predictors)
    guide = Guide(
        predictors,
        described["precisions"],
        _unpack_pairs(under("settled", arrays), local),
        _unpack_pairs(under("recent", arrays), local),
        Weights({table: terms[table] for table in described["tables"]}, shared["keys"]),
        components={
            t: term.component(under(f"parts/{t}", arrays))
            for t, term in terms.items()
            if isinstance(term, ComponentTerm)
        },
        samples=_unpack_draws(described, arrays, model, path),
        curvature=_unpack_sparse(under("curvature", shared)),
        **_by_attribute(described, _GUIDE_NUMBERS),
        **_by_attribute(shared, _GUIDE_ARRAYS),
    )
    guide = replace(guide, usual_ranks=UsualRanks(*guide.usual_ranks)).anchored(
        *guide.usual_rank_prior
    )
    if "drift" in described:
        guide = replace(guide, drift=Drift(**_by_attribute(described["drift"], _DRIFT_FIELDS)))
    encoder = Encoder(
        {name: _unpack_ids(values) for name, values in under("ids", arrays).items()},
        {name: (centre, spread) for name, (centre, spread) in described["scalings"].items()},
    )
    fields = _by_attribute(described, _FIT_FIELDS)
    fields["elbo"] = tuple(fields["elbo"])
    if "memory" in described:
        fields["memory"] = Memory.unpack(described["memory"], under("memory", arrays))
    sample, replay_buffer = (under(name, arrays) for name in ("sample", "backlog"))
    pages = (
        EncodedLog.from_global_codes(sample),
        EncodedLog.from_global_codes(replay_buffer) if replay_buffer else None,
    )
    return FitState(model, encoder, guide, *pages, **fields)


def _open(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Arrays]:
    file = os.path.expanduser(path)
    if not os.path.isfile(file):
        raise DataError(f"There is no file {path}.")
    damaged = f"{path} is cut short, altered, or not a saved posterior. Save or copy it again."
    try:
        with safe_open(file, "numpy") as saved:
            header = saved.metadata() or {}
            version = header.get("bayesclick", "")
            if version.isdecimal() and int(version) > FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade bayesclick."
                )
            arrays = {name: saved.get_tensor(name) for name in saved.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: a foreign dtype
        raise DataError(damaged) from error
    text = header.get("fit", "")
    readable = version in map(str, range(1, FORMAT_VERSION + 1))
    if not readable or header.get("crc32") != _checksum(text, arrays):
        raise DataError(damaged)
    return json.loads(text), arrays


def _checksum(text: str, arrays: Arrays) -> str:
    code = zlib.crc32(text.encode())
    for name, values in sorted(arrays.items()):
        code = zlib.crc32(f"{name} {values.dtype} {values.shape}".encode(), code)
        code = zlib.crc32(values.reshape(-1).view(np.uint8).data, code)
    return str(code)


def _pack_sparse(prefix: str, matrix: sparse.csr_array) -> Arrays:
    parts = {name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")}
    return {f"{prefix}/{name}": np.asarray(values) for name, values in parts.items()}


def _unpack_sparse(parts: Arrays) -> sparse.csr_array:
    cells = parts["data"], parts["indices"], parts["indptr"]
    matrix = sparse.csr_array(cells, tuple(parts["shape"]))
    matrix.check_format()
    return matrix


def _pack_pairs(prefix: str, pairs: PairSites) -> Arrays:
    arrays = _by_key(pairs, _PAIR_ARRAYS)
    arrays |= {f"traits/{name}": values for name, values in pairs.pair_features.items()}
    for k, cross in enumerate(pairs.cross_precision):
        arrays |= _pack_sparse(f"cross/{k}", cross)
    return {f"{prefix}/{name}": values for name, values in arrays.items()}


def _unpack_pairs(arrays: Arrays, predictors: int) -> PairSites:
    cross = tuple(_unpack_sparse(under(f"cross/{k}", arrays)) for k in range(predictors))
    return PairSites(
        **_by_attribute(arrays, _PAIR_ARRAYS),
        cross_precision=cross,
        pair_features=under("traits", arrays),
    )


def _pack_draws(samples: Samples | None, model: Program) -> tuple[dict[str, Any], Arrays]:
    if samples is None:
        return {"nuts": None}, {}
    described: dict[str, Any] = {"nuts": samples.diagnostics, "drawn_by": samples.method}
    arrays = _by_key(samples, _SAMPLE_ARRAYS, "nuts/")
    if (own := samples.own) is not None:
        described["own_sites"] = {"random": own.random, "names": model.own_sites}
        arrays |= {f"latents/{name}": values for name, values in own.latents.items()}
        arrays |= {f"parameters/{name}": values for name, values in own.parameters.items()}
    return described, arrays


def _unpack_draws(
    described: dict[str, Any], arrays: Arrays, model: Program, path: object
) -> Samples | None:
    own = None
    if about := described.get("own_sites"):
        own = OwnSites(under("latents", arrays), under("parameters", arrays), about["random"])
    if set(model.own_sites) != set(about["names"] if about else ()):
        raise DataError(f"{path} was fitted with other Pyro sites than {model!r} now has.")
    if described["nuts"] is None:
        return None
    draws = _by_attribute(under("nuts", arrays), _SAMPLE_ARRAYS)
    method = described.get("drawn_by", "nuts")
    return Samples(**draws, diagnostics=described["nuts"], method=method, own=own)


def _pack_ids(vocabulary: Vocabulary) -> np.ndarray:
    metadata = {"folded": ""} if vocabulary.folded else None
    table, sink = pa.table({"id": vocabulary.values}, metadata=metadata), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _unpack_ids(values: np.ndarray) -> Vocabulary:
    table = pa.ipc.open_stream(pa.py_buffer(values)).read_all()
    table.validate(full=True)
    return Vocabulary.of(table["id"], folded=b"folded" in (table.schema.metadata or {}))
