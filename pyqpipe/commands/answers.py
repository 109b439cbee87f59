"""What `run` prints for a model that knows the names of its classes."""

from collections.abc import Iterator
from typing import Any

from pyqpipe.samples import Samples
from pyqpipe.samples.progress import track
from pyqpipe.session import Session
from pyqpipe.session.answering.classifier import best_of, tags_of
from pyqpipe.session.answering.texts import roles_of
from pyqpipe.session.tokenizing import open_tokenizer
from pyqpipe.session.usage import Carried
from pyqpipe.support.tables import aligned
from qpipe_dialect.errors import Error


def _each(session: Session, samples: Samples, carried: Carried) -> Iterator[dict[str, Any]]:
    usage, is_tagger = carried.usage, carried.usage.task == "tags"
    if usage.task not in ("classes", "tags") or not usage.output or (is_tagger and not carried.tokenizer):
        raise Error("The model names no classes, so there are no answers to print. Save its outputs with -o OUT.npz.")
    tokenizer = open_tokenizer(carried.tokenizer.decode()) if is_tagger and carried.tokenizer else None
    names = {role: spec.name for spec, role in roles_of(session.signature.inputs).items()} if is_tagger else {}
    for batch in track(samples, "Running"):
        for row, logits in enumerate(session.run(batch.inputs)[usage.output][: batch.count]):
            if is_tagger:
                ids = batch.inputs[names["ids"]][row]
                real = batch.inputs[names["mask"]][row] != 0 if "mask" in names else slice(None)
                yield {"tags": [tag._asdict() for tag in tags_of(usage, tokenizer, ids[real].tolist(), logits[real])]}
            else:
                yield best_of(usage, logits)._asdict()


def answers(session: Session, samples: Samples) -> tuple[dict[str, Any], str]:
    """As JSON and as text."""
    carried, found, rows = Carried.of(session.attached), [], []
    for at, answer in enumerate(_each(session, samples, carried)):
        source = samples.prepared.sources[at][1] if samples.prepared else f"sample {at}"
        parts = list(source) if isinstance(source, tuple) else [str(source)]
        found.append({"input": parts if parts[1:] else parts[0], **answer})
        if "tags" in answer:  # O is for a token that is outside any entity.
            rows.append([" ".join(tag["token"] + f"/{tag['label']}" * (tag["label"] != "O") for tag in answer["tags"])])
        else:
            rows.append(
                [f"{answer['score']:.4f}", *[answer["label"]] * (len(carried.usage.labels) > 1), " | ".join(parts)]
            )
    return {"files": [], "samples": len(found), "answers": found}, "\n".join(aligned(rows))
