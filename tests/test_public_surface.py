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
            "out images labels * m_plus= m_minus= absent_weight= reconstruction_weight= targets="
        ),
        "create_model": "name input_shape= num_classes= * backend= **options",
        "load": "run * device= backend=",
        "nn": "",
        "ops": "",
        "save": "model folder * overwrite=",
    },
    "torchcaps.ops": {
        "attention_routing": "votes weight * return_couplings= backend=",
        "dynamic_routing": (
            "u weight * iterations= bias= leaky= detach= mask= return_couplings= backend="
        ),
        "margin_loss": "scores target * m_plus= m_minus= absent_weight=",
        "squash": "s dim=",
    },
    "torchcaps.nn": {
        "CapsuleActivation": "channels capsule_size * function= backend=",
        "CapsuleActivation.forward": "s residual=",
        "CapsuleActivation.reset_parameters": "",
        "CapsuleHead": (
            "in_features num_classes * channels= primary_size= capsule_size= iterations= "
            "channels_last= backend="
        ),
        "CapsuleHead.forward": "features mask= * return_couplings=",
        "CapsuleHead.reset_parameters": "",
        "ConvAttentionCapsules": (
            "in_channels in_size out_channels out_size * kernel_size= stride= padding= dropout= "
            "residual= function= dims= backend="
        ),
        "ConvAttentionCapsules.forward": "u * return_couplings=",
        "ConvAttentionCapsules.output_size": "size",
        "ConvAttentionCapsules.reset_parameters": "",
        "ConvDynamicCapsules": (
            "in_channels in_size out_channels out_size * kernel_size= stride= padding= "
            "iterations= bias= leaky= detach= dims= backend="
        ),
        "ConvDynamicCapsules.forward": "u mask= * return_couplings=",
        "ConvDynamicCapsules.output_size": "size",
        "DynamicCapsules": (
            "in_capsules in_size out_capsules out_size * matrices= iterations= bias= leaky= "
            "detach= backend="
        ),
        "DynamicCapsules.forward": "u mask= * return_couplings=",
        "DynamicCapsules.reset_parameters": "",
        "FullAttentionCapsules": (
            "in_channels in_size out_capsules out_size * map_size dropout= function= backend="
        ),
        "FullAttentionCapsules.forward": "u * return_couplings=",
        "FullAttentionCapsules.output_size": "size",
        "FullAttentionCapsules.reset_parameters": "",
        "MaskedDecoder": "capsules capsule_size output_shape * hidden=",
        "MaskedDecoder.forward": "capsules classes=",
        "PrimaryCapsules": (
            "in_channels channels capsule_size * kernel_size= stride= padding= activation= dims= "
            "backend="
        ),
        "PrimaryCapsules.forward": "features",
        "PrimaryCapsules.output_size": "size",
        "set_backend": "module backend",
    },
    "torchcaps.models": {
        "Classifier": "",
        "Classifier.decode": "capsules classes=",
        "Classifier.forward": "images labels= * objects=",
        "Classifier.trace": "images",
        "Output": "scores capsules= reconstruction= logits= reconstruction_weight= absent_weight=",
        "Trace": "output features couplings",
        "capsule_loss": (
            "out images labels * m_plus= m_minus= absent_weight= reconstruction_weight= targets="
        ),
        "create_model": "name input_shape= num_classes= * backend= **options",
        "list_models": "",
    },
    "torchcaps.data": {
        "Data": "* train validation test class_names multi_label preprocessing source",
        "Data.fingerprint": "",
        "Data.for_evaluation": "",
        "Data.with_validation": "fraction * seed limit=",
        "Draw": "images labels objects= targets=",
        "Preprocessing": "shape * fit= pixel_range= background=",
        "Preprocessing.__call__": "image * invert=",
        "Preprocessing.from_dict": "saved",
        "Preprocessing.looks_inverted": "image",
        "Preprocessing.to_dict": "",
        "Split": "",
        "Split.batches": "batch_size",
        "Split.draw": "indices * seed",
        "Split.images": "indices",
        "Split.is_generated": "",
        "Split.labels": "",
        "Split.name": "index",
        "Split.subset": "indices",
        "augment": "images * shift= rotation= scale= shear= elastic= flip= generator",
        "find_images": "paths",
        "load_data": (
            "source * class_names= preprocessing= image_size= fit= pixel_range= channels_last= "
            "multi_label= label_column="
        ),
        "read_image": "path",
    },
    "torchcaps.training": {
        "evaluate": (
            "run data= * batch_size= device= precision= progress= label_column= channels_last="
        ),
        "info": "",
        "predict": "run images * invert= capsules= batch_size= device= progress=",
        "train": (
            "model= data= * out recipe= epochs= minutes= batch_size= learning_rate= settings= "
            "options= data_options= seed= init= resume= overwrite= device= precision= backend= "
            "checkpoint_seconds= progress="
        ),
        "write_csv": "predictions file",
    },
    "torchcaps.inference": {
        "evaluate": (
            "run data= * batch_size= device= precision= progress= label_column= channels_last="
        ),
        "predict": "run images * invert= capsules= batch_size= device= progress=",
        "write_csv": "predictions file",
    },
    "torchcaps.checkpoint": {
        "Run": "* path model options class_names multi_label preprocessing training metrics=",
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
        "Mistakes": "* accuracy scores confusion indices predicted true",
        "Perturbation": "* label capsule offsets pictures changes",
        "Reconstruction": "* classes scores pictures errors",
        "Robustness": "* count amounts accuracy",
        "Routing": "* kind scores maps entropy largest choices",
        "align": "differences",
        "chance_ratios": "size * steps= seed=",
        "find_mistakes": "model images labels",
        "make_report": (
            "run data= * out= compare= samples= image= seed= device= label_column= channels_last= "
            "progress="
        ),
        "measure_equivariance": "model images labels * size= seed= progress=",
        "measure_robustness": "model images labels * amounts= seed= progress=",
        "perturb": "model image label= * offsets=",
        "reconstruct": "model images classes=",
        "trace_routing": "model images",
        "untrained": "model * seed=",
    },
    "torchcaps.comparison": {
        "Row": "model settings= name=",
        "compare": (
            "models data * out seeds= folds= seed= recipe= epochs= minutes= batch_size= "
            "learning_rate= patience= settings= options= backbone= unfreeze= data_options= device= "
            "precision= backend= checkpoint_seconds= progress="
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
        "--out --model --data --seed --init --resume --overwrite --recipe --epochs --batch-size "
        "--minutes "
        "--learning-rate --lr --set --option --image-size --fit --pixel-range --channels-last "
        "--channels-first --label-column --multi-label --single-label --device --precision "
        "--backend --checkpoint-seconds"
    ),
    "evaluate": (
        "RUN --data --json --label-column --channels-last --channels-first --batch-size --device "
        "--precision"
    ),
    "compare": (
        "--model --out --data --seeds --folds --seed --json --recipe --epochs --minutes "
        "--batch-size --learning-rate --lr --patience --set --option --backbone --unfreeze --dims "
        "--image-size --fit --pixel-range --channels-last --channels-first --label-column "
        "--split-column --group-column --group-folders --skip-damaged --multi-label "
        "--single-label --device --precision --backend --checkpoint-seconds --import"
    ),
    "predict": "RUN IMAGES --json --csv --capsules --invert --batch-size --device",
    "report": (
        "RUN --data --out --compare --json --samples --image --seed --device --label-column "
        "--channels-last --channels-first"
    ),
    "export": "RUN --out",
    "info": "--json",
}

# Only the library makes these, so their constructors are not public.
MADE_BY_THE_LIBRARY = {"Classifier", "Split"}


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
    return " ".join(word for word in words if word not in ("self", "cls"))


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
