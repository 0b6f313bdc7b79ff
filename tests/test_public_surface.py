"""Programs rely on these names, arguments and flags. Add to the lists; never rename or remove.

A trailing = marks an argument with a default, and those after * are keyword-only.
"""

import inspect
import pkgutil
import re
from functools import cached_property
from importlib import import_module

import pytest
from support.docs import ROOT, commands

import torchcaps

SURFACE = {
    "torchcaps": {
        "TorchcapsError": "",
        "TorchcapsWarning": "",
        "capsule_loss": (
            "out images labels * m_plus= m_minus= absent_weight= reconstruction_weight= targets= "
            "spread_margin="
        ),
        "create_model": "name input_shape= num_classes= * backend= **options",
        "load": "run * device= backend=",
        "nn": "",
        "ops": "",
        "register_model": "name * title= recipes=",
        "register_routing": "name",
        "save": "model folder * overwrite=",
    },
    "torchcaps.ops": {
        "attention_routing": "votes weight * return_couplings= backend=",
        "dynamic_routing": (
            "u weight * iterations= bias= leaky= detach= mask= return_couplings= backend="
        ),
        "em_routing": "u weight * activation beta_u beta_a iterations= mask= backend=",
        "inverted_dot_routing": "u weight * norm_weight norm_bias iterations= mask= backend=",
        "margin_loss": "scores target * m_plus= m_minus= absent_weight=",
        "self_attention_routing": "u weight * prior mask= backend=",
        "self_routing": "u weight * activation gate_weight gate_bias mask= backend=",
        "spread_loss": "activations target margin=",
        "squash": "s dim=",
    },
    "torchcaps.nn": {
        "CapsuleActivation": "channels capsule_size * function= backend=",
        "CapsuleActivation.forward": "s residual=",
        "CapsuleActivation.reset_parameters": "",
        "CapsuleHead": (
            "in_features num_classes * routing= channels= primary_size= capsule_size= iterations="
            " channels_last= backend="
        ),
        "CapsuleHead.classify": "u mask= * activation=",
        "CapsuleHead.forward": "features mask= * return_couplings= **rest",
        "CapsuleHead.loss": "",
        "CapsuleHead.reset_parameters": "",
        "CapsuleHead.route": "u mask= * activation=",
        "ConvAttentionCapsules": (
            "in_channels in_size out_channels out_size * kernel_size= stride= padding= dropout= "
            "residual= function= dims= backend="
        ),
        "ConvAttentionCapsules.forward": "u * return_couplings=",
        "ConvAttentionCapsules.output_size": "size",
        "ConvAttentionCapsules.reset_parameters": "",
        "ConvCapsules": (
            "in_channels in_size out_channels out_size * routing= kernel_size= stride= padding= "
            "dims= min_length= backend= **options"
        ),
        "ConvCapsules.classify": "u mask= * activation=",
        "ConvCapsules.forward": "u mask= * activation= return_couplings=",
        "ConvCapsules.loss": "",
        "ConvCapsules.output_size": "size",
        "ConvCapsules.reset_parameters": "",
        "ConvCapsules.route": "u mask= * activation=",
        "ConvDynamicCapsules": (
            "in_channels in_size out_channels out_size * kernel_size= stride= padding= "
            "iterations= bias= leaky= detach= dims= backend="
        ),
        "ConvDynamicCapsules.forward": "u mask= * return_couplings=",
        "ConvDynamicCapsules.output_size": "size",
        "Couplings": "* layer kind values sums_over grid_of leaky= evidence=",
        "Couplings.grid": "",
        "Couplings.input_axes": "",
        "Couplings.sum_axes": "",
        "DenseCapsules": (
            "in_capsules in_size out_capsules out_size * routing= matrices= min_length= backend= "
            "**options"
        ),
        "DenseCapsules.classify": "u mask= * activation=",
        "DenseCapsules.forward": "u mask= * activation= return_couplings=",
        "DenseCapsules.loss": "",
        "DenseCapsules.reset_parameters": "",
        "DenseCapsules.route": "u mask= * activation=",
        "DynamicCapsules": (
            "in_capsules in_size out_capsules out_size * matrices= iterations= bias= leaky= "
            "detach= backend="
        ),
        "DynamicCapsules.classify": "u mask= * activation=",
        "DynamicCapsules.forward": "u mask= * activation= return_couplings=",
        "DynamicCapsules.loss": "",
        "DynamicCapsules.reset_parameters": "",
        "DynamicCapsules.route": "u mask= * activation=",
        "FullAttentionCapsules": (
            "in_channels in_size out_capsules out_size * map_size dropout= function= backend="
        ),
        "FullAttentionCapsules.forward": "u * return_couplings=",
        "FullAttentionCapsules.output_size": "size",
        "FullAttentionCapsules.reset_parameters": "",
        "MaskedDecoder": "capsules capsule_size output_shape * hidden= sigmoid=",
        "MaskedDecoder.forward": "capsules classes=",
        "PrimaryCapsules": (
            "in_channels channels capsule_size * kernel_size= stride= padding= activation= dims= "
            "backend="
        ),
        "PrimaryCapsules.forward": "features",
        "PrimaryCapsules.output_size": "size",
        "RoutingAlgorithm": "",
        "RoutingAlgorithm.build": "sizes",
        "RoutingAlgorithm.forward": "u weight * activation= mask=",
        "RoutingAlgorithm.initialise": "weight sizes",
        "RoutingAlgorithm.primary": "s",
        "RoutingAlgorithm.score": "poses activations",
        "RoutingAlgorithm.vote_weights": "couplings",
        "RoutingAlgorithm.weigh_positions": "u share positions",
        "create_routing": "name **options",
        "list_routings": "",
        "record_couplings": "module",
        "register_routing": "name",
        "set_backend": "module backend",
    },
    "torchcaps.models": {
        "Classifier": "",
        "Classifier.decode": "capsules classes=",
        "Classifier.excludes_classes": "",
        "Classifier.forward": "images labels= * objects=",
        "Classifier.reconstructs": "",
        "Classifier.trace": "images",
        "Output": (
            "scores capsules= reconstruction= logits= reconstruction_weight= absent_weight= "
            "activations= familiarity="
        ),
        "Trace": "output features couplings",
        "capsule_loss": (
            "out images labels * m_plus= m_minus= absent_weight= reconstruction_weight= targets= "
            "spread_margin="
        ),
        "create_model": "name input_shape= num_classes= * backend= **options",
        "list_models": "",
        "register_model": "name * title= recipes=",
    },
    "torchcaps.data": {
        "Data": (
            "* train validation test class_names multi_label preprocessing source summary= "
            "ignored_options="
        ),
        "Data.fingerprint": "",
        "Data.fold_indices": "count * seed",
        "Data.folds": "count * seed",
        "Data.for_evaluation": "",
        "Data.with_validation": "fraction * seed limit=",
        "Data.without_groups": "",
        "Draw": "images labels objects= targets=",
        "Preprocessing": (
            "shape * fit= pixel_range= background= mean= deviation= channel_names= per_scan="
        ),
        "Preprocessing.__call__": "image * invert=",
        "Preprocessing.dims": "",
        "Preprocessing.from_dict": "saved",
        "Preprocessing.looks_inverted": "image",
        "Preprocessing.to_dict": "",
        "Split": "",
        "Split.batches": "batch_size",
        "Split.draw": "indices * seed",
        "Split.groups": "",
        "Split.images": "indices",
        "Split.is_generated": "",
        "Split.labels": "",
        "Split.name": "index",
        "Split.subset": "indices",
        "augment": (
            "images * shift= rotation= scale= shear= elastic= flip= shift_share= gain= noise= "
            "generator"
        ),
        "find_images": "paths",
        "load_data": (
            "source * class_names= preprocessing= dims= image_size= fit= pixel_range= "
            "channels_last= multi_label= label_column= split_column= group_column= group_folders="
            " skip_damaged="
        ),
        "read_image": "path",
    },
    "torchcaps.training": {
        "Epoch": "* number metrics history model path",
        "TensorBoard": "folder=",
        "TensorBoard.__call__": "epoch",
        "evaluate": (
            "run data= * batch_size= device= precision= progress= label_column= channels_last= "
            "split_column= group_column= group_folders= skip_damaged= positive_class="
        ),
        "info": "",
        "predict": (
            "run images * invert= capsules= fit= skip_damaged= batch_size= device= progress="
        ),
        "train": (
            "model= data= * out recipe= epochs= minutes= batch_size= learning_rate= settings= "
            "options= data_options= seed= init= resume= overwrite= device= precision= backend= "
            "checkpoint_seconds= progress= patience= callbacks= backbone= unfreeze="
        ),
        "write_csv": "predictions file",
    },
    "torchcaps.inference": {
        "evaluate": (
            "run data= * batch_size= device= precision= progress= label_column= channels_last= "
            "split_column= group_column= group_folders= skip_damaged= positive_class="
        ),
        "predict": (
            "run images * invert= capsules= fit= skip_damaged= batch_size= device= progress="
        ),
        "write_csv": "predictions file",
    },
    "torchcaps.checkpoint": {
        "Run": (
            "* path model options class_names multi_label preprocessing training metrics= "
            "familiarity_threshold="
        ),
        "load": "run * device= backend=",
        "read_run": "run",
        "save": "model folder * overwrite=",
    },
    "torchcaps.analysis": {
        "Alignment": "* vectors unoriented ratios",
        "Equivariance": (
            "* families classes vectors ratios unrelated_ratios cosines unoriented_cosines "
            "step_cosines"
        ),
        "Equivariance.by_class": "values",
        "Evidence": "* maps method classes scores extent",
        "Mistakes": "* accuracy scores confusion indices predicted true",
        "Perturbation": "* label capsule offsets pictures changes",
        "Reconstruction": "* classes scores pictures errors",
        "Robustness": "* count amounts accuracy",
        "Routing": "* kind scores maps entropy largest choices stages=",
        "align": "differences",
        "chance_ratios": "size * steps= seed=",
        "evidence": "model images classes=",
        "find_mistakes": "model images labels",
        "make_report": (
            "run data= * out= compare= samples= image= seed= device= label_column= channels_last="
            " split_column= group_column= group_folders= skip_damaged= positive_class= progress="
        ),
        "measure_equivariance": "model images labels * size= seed= progress=",
        "measure_robustness": "model images labels * amounts= seed= progress=",
        "perturb": "model image label= * offsets=",
        "reconstruct": "model images classes=",
        "trace_evidence": "model images classes=",
        "trace_routing": "model images",
        "untrained": "model * seed=",
    },
    "torchcaps.comparison": {
        "Row": "model settings= name=",
        "compare": (
            "models data * out seeds= folds= seed= recipe= epochs= minutes= batch_size= "
            "learning_rate= patience= settings= options= backbone= unfreeze= data_options= "
            "device= precision= backend= checkpoint_seconds= progress="
        ),
    },
    "torchcaps.sklearn": {
        "CapsNetClassifier": (
            "model= * epochs= minutes= batch_size= learning_rate= patience= recipe= settings= "
            "options= backbone= unfreeze= dims= input_shape= channels_last= pixel_range= "
            "random_state= device= precision= backend= verbose="
        ),
        "CapsNetClassifier.decision_function": "X",
        "CapsNetClassifier.fit": "X y groups=",
        "CapsNetClassifier.predict": "X",
        "CapsNetClassifier.predict_proba": "X",
        "CapsNetClassifier.set_fit_request": "* groups=",
        "CapsNetClassifier.set_score_request": "* sample_weight=",
        "CapsNetClassifier.transform": "X",
    },
    "torchcaps.export": {
        "export_onnx": "run out",
    },
    "torchcaps.cli": {
        "main": "arguments=",
    },
}

COMMANDS = {
    "train": (
        "--out --model --data --seed --init --resume --overwrite --tensorboard --recipe "
        "--epochs --minutes --batch-size --learning-rate --lr --patience --set --option "
        "--backbone --unfreeze --dims --image-size --fit --pixel-range --channels-last "
        "--channels-first --label-column --split-column --group-column --group-folders "
        "--skip-damaged --multi-label --single-label --device --precision --backend "
        "--checkpoint-seconds --import"
    ),
    "evaluate": (
        "RUN --data --json --positive-class --label-column --split-column --group-column "
        "--group-folders --no-group-folders --skip-damaged --no-skip-damaged --channels-last "
        "--channels-first --batch-size --device --precision --import"
    ),
    "compare": (
        "--model --out --data --seeds --folds --seed --json --recipe --epochs --minutes "
        "--batch-size --learning-rate --lr --patience --set --option --backbone --unfreeze "
        "--dims --image-size --fit --pixel-range --channels-last --channels-first "
        "--label-column --split-column --group-column --group-folders --skip-damaged "
        "--multi-label --single-label --device --precision --backend --checkpoint-seconds "
        "--import"
    ),
    "predict": (
        "RUN IMAGES --json --csv --capsules --explain --fit --invert --skip-damaged "
        "--batch-size --device --import"
    ),
    "report": (
        "RUN --data --out --compare --json --samples --image --seed --device --positive-class"
        " --label-column --split-column --group-column --group-folders --no-group-folders "
        "--skip-damaged --no-skip-damaged --channels-last --channels-first --import"
    ),
    "export": "RUN --out --import",
    "info": "--json --import",
}

# Their constructors are not public: only the library or a subclass calls them.
MADE_BY_THE_LIBRARY = {"Classifier", "RoutingAlgorithm", "Split"}


def public(package):
    module = import_module(package)
    return {name: getattr(module, name) for name in module.__all__}


def arguments(function):
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=" * (each.default is not each.empty))
    return " ".join(word for word in words if word not in ("self", "cls") and word[0] != "_")


def surface(package):
    """Each public name, method and property, with its arguments."""
    found = {}
    for name, thing in public(package).items():
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        bare = is_error or inspect.ismodule(thing) or name in MADE_BY_THE_LIBRARY
        found[name] = "" if bare else arguments(thing)
        ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("torchcaps")]
        members = {key for c in ours for key in vars(c) if key[0] != "_" or key == "__call__"}
        for member in members - {"extra_repr"}:
            value = getattr(thing, member)
            if isinstance(value, property | cached_property):
                found[f"{name}.{member}"] = ""
            elif inspect.isroutine(value):
                found[f"{name}.{member}"] = arguments(value)
    return found


def test_every_subpackage_is_listed():
    found = pkgutil.iter_modules(torchcaps.__path__, "torchcaps.")
    packages = {each.name for each in found if each.ispkg and "._" not in each.name}
    assert {"torchcaps", *packages} == set(SURFACE)


@pytest.mark.parametrize("package", SURFACE)
def test_names_and_arguments(package):
    assert surface(package) == SURFACE[package]


def test_commands_and_flags():
    pinned = {name: set(flags.split()) for name, flags in COMMANDS.items()}
    assert {name: set(flags) for name, flags in commands().items()} == pinned


def test_the_api_reference_has_every_public_name_once_and_no_other():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = [
        public(package)[name] for package, name in re.findall(r"(?m)^::: (\S+)\.(\w+)$", text)
    ]
    things = {thing for package in SURFACE for thing in public(package).values()}
    assert set(listed) == {thing for thing in things if not inspect.ismodule(thing)}
    assert len(listed) == len(set(listed))
    assert [thing for thing in listed if not thing.__doc__] == []
