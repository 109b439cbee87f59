"""What a checkpoint that generates no text is for: the rules for its inputs, and the meaning of its outputs."""

from dataclasses import replace
from typing import Any

from torch_mlir import ir

from pyqpipe.loading.checkpoints import pooling
from pyqpipe.loading.checkpoints.encoders import ENCODERS, HIDDEN, LOGITS, MASK, TYPES
from pyqpipe.loading.checkpoints.files import MODULES, TRANSFORMER_CONFIGS, Checkpoint, read_json
from pyqpipe.loading.checkpoints.pooling import VECTORS
from pyqpipe.loading.checkpoints.programs import Values, extend
from pyqpipe.loading.checkpoints.settings import Settings
from pyqpipe.model import Model
from pyqpipe.session.usage import Activation, TextRules, Usage
from qpipe_dialect.errors import Error

_LONGEST = 512  # tokens, if nothing says
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.linear.Identity": "none",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}
_PLAIN_CALLS = [{"text": {"method": "forward", "method_output_name": name}} for name in (HIDDEN, LOGITS)]


def read_labels(config: Settings, count: int | None = None) -> list[str]:
    names = config.get("id2label") or config.get("label_names")
    if names is None:
        return [f"LABEL_{number}" for number in range(count or config.count("num_labels", 2))]
    names = dict(enumerate(names)) if isinstance(names, list) else names
    by_number = {str(number): str(name) for number, name in names.items()} if isinstance(names, dict) else {}
    numbers = [str(number) for number in range(count or len(by_number) or 1)]
    if by_number.keys() != {*numbers}:
        raise config.refusal("id2label", f"It must name the model's classes 0 to {len(numbers) - 1}.")
    return [by_number[number] for number in numbers]


class Task:
    """Reads what sentence-transformers adds to a checkpoint, before anything large is downloaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self.modules = pooling.list_modules(checkpoint)
        self._whole = whole = checkpoint.settings("config_sentence_transformers.json")
        whole.choice("model_type", ("SentenceTransformer", "CrossEncoder"), "SentenceTransformer")
        found = (name for name in TRANSFORMER_CONFIGS if read_json(checkpoint.folder / name))
        self._first = first = checkpoint.settings(next(found, TRANSFORMER_CONFIGS[0]))
        first.choice("transformer_task", ("feature-extraction", "sequence-classification"), "feature-extraction")
        first.choice("module_output_name", ("token_embeddings", "scores"), "scores")
        if first.get("modality_config") not in (None, *_PLAIN_CALLS):
            raise first.refusal("modality_config", "It knows only a plain call on text.")
        self.lower_case = first.flag("do_lower_case")
        first.ignore("max_seq_length", "unpad_inputs")
        whole.ignore("prompts", "default_prompt_name", "truncate_dim", "activation_fn")
        whole.ignore("similarity_fn_name", "keep_in_fp32_modules", "requirements")
        for each in first, whole:
            each.refuse_unread()

    def longest(self) -> int:
        """Where a text is cut."""
        own, kind = (
            self._checkpoint.settings("tokenizer_config.json"),
            ENCODERS.get(str(self._config.get("model_type"))),
        )
        positions = kind.longest(self._config) if kind else self._config.get("max_position_embeddings")
        key = next((key for key in ("model_max_length", "max_len") if key in own), None)
        asked = key and own.number(key)  # a vast one stands for no limit
        if self._first.get("max_seq_length") is not None:
            asked = self._first.count("max_seq_length")
        limits = (int(each) for each in (asked, positions) if isinstance(each, int | float) and 0 < each < 2**31)
        return min(limits, default=_LONGEST)

    def _named_activation(self) -> Activation | None:
        nested = self._config.get("sentence_transformers")
        places = (
            (self._whole, "activation_fn"),
            (Settings(nested if isinstance(nested, dict) else {}, "sentence_transformers."), "activation_fn"),
            (self._config, "sbert_ce_default_activation_function"),
        )
        return next((_ACTIVATIONS[each.choice(key, _ACTIVATIONS)] for each, key in places if each.get(key)), None)

    def _judges_pairs(self, head: str) -> bool:
        """A question and its passage; a reranker's query and passage; a premise and its hypothesis."""
        if head != "ForSequenceClassification" and not self._named_activation():
            return head == "ForQuestionAnswering"
        labels = read_labels(self._config)
        return bool(self._named_activation() and len(labels) == 1) or "entailment" in map(str.lower, labels)

    def text_rules(self, head: str) -> TextRules:
        prompts, default = self._whole.get("prompts") or {}, self._whole.get("default_prompt_name")
        if not isinstance(prompts, dict) or not all(isinstance(each, str | None) for each in prompts.values()):
            raise self._whole.refusal("prompts", "Each must be a text.")
        prompts = {name: text or "" for name, text in prompts.items()}
        names = self._checkpoint.settings("tokenizer_config.json").get("model_input_names")
        return TextRules(
            self.longest(),
            pads=self._config.get("model_type") in ENCODERS,
            pairs=self._judges_pairs(head),
            types=not isinstance(names, list) or TYPES in names,
            prompts=prompts,
            prompt="" if default is None else prompts[self._whole.choice("default_prompt_name", prompts)],
        )

    def _activation(self, count: int) -> Activation:
        problems = {"regression": "none", "multi_label_classification": "sigmoid"}
        usual: Any = problems.get(str(self._config.get("problem_type")), "sigmoid" if count == 1 else "softmax")
        return self._named_activation() or usual

    def _pooled(self, model: Model, hidden: str) -> Model:
        if MASK not in (spec.name for spec in model.signature.inputs):
            raise Error(f"its model has no input {MASK}, which pooling needs. Export it again with one.")

        def build(values: Values) -> dict[str, ir.Value]:
            if not self.modules:
                return {hidden: values[hidden], VECTORS: pooling.pool("pooling", "mean", values[hidden], values[MASK])}
            x = pooling.add_modules(self._checkpoint, self.modules, model.program.store, values[hidden], values[MASK])
            is_cut = self._whole.get("truncate_dim") is not None
            return {VECTORS: pooling.truncate(x, self._whole.count("truncate_dim")) if is_cut else x}

        extend(model.program, build, features=True)
        if not self.modules:
            model.program.notices.append(
                f"the checkpoint has no {MODULES} that says how to pool, so {VECTORS} is the mean of the tokens, not "
                "normalized, as sentence-transformers would have it"
            )
        return replace(model, pooled_from=(hidden,))

    def finish(self, model: Model, head: str) -> tuple[Model, Usage]:
        """Adds any pooling, and says which output holds the answer."""
        outputs = {spec.name: spec.shape for spec in model.signature.outputs}
        takes_tokens = all(spec.dtype.startswith(("int", "bool")) for spec in model.signature.inputs)
        hidden = next((name for name in (HIDDEN, "token_embeddings") if len(outputs.get(name, ())) == 3), None)
        if takes_tokens and hidden and (self.modules or not {VECTORS, LOGITS} & outputs.keys()):
            return self._pooled(model, hidden), Usage(task="vectors", output=VECTORS)
        if self.modules:
            raise Error(f"its {MODULES} pools a text's {HIDDEN}, and its model gives only {', '.join(outputs)}.")
        if LOGITS not in outputs and (hidden or {VECTORS, "pooler_output"} & outputs.keys()):
            extend(model.program, lambda values: {name: values[name] for name in outputs}, features=True)
            output = next((name for name in (VECTORS, "pooler_output") if name in outputs), None)
            return model, Usage(task="vectors", output=output) if output else Usage()
        shape = outputs.get(LOGITS, ())
        is_tagger = head == "ForTokenClassification" and len(shape) == 3
        if not (len(shape) == 2 or is_tagger) or not isinstance(count := shape[-1], int):
            return model, Usage()
        labels, activation = read_labels(self._config, count), self._activation(count)
        return model, Usage(
            task="tags" if is_tagger else "classes", output=LOGITS, labels=labels, activation=activation
        )
