"""Maps the method names in configs and exports to `Method` classes."""

from latentvla_jax.methods.base import Method
from latentvla_jax.methods.capabilities import METHOD_CAPABILITIES, OUTPUT_CAPABILITIES, PROCESSOR_CAPABILITIES
from latentvla_jax.methods.processor import Processor
from latentvla_jax.methods.settings import MethodSettings
from latentvla_jax.utils.errors import InputError, make_unknown_name_error

METHODS: dict[str, type[Method]] = {Method.name: Method}


def register[M: type[Method]](method_class: M) -> M:
    """Class decorator that validates a method's declarations and makes it available by its `name`."""
    _check_name(method_class)
    _check_declarations(method_class)
    _check_capabilities(method_class)
    METHODS[method_class.name] = method_class
    return method_class


def find_method(name: str) -> type[Method]:
    """Returns the registered class. `name` may come from a file, so it never causes an import."""
    if name not in METHODS:
        hint = "For a method of your own, pass --plugin=FILE.py or, in Python, import that file first."
        raise InputError(f"{make_unknown_name_error('method', name, METHODS)} {hint}")
    return METHODS[name]


def _check_name(method_class: type[Method]) -> None:
    registered = METHODS.get(method_class.name, method_class)
    # Classes are compared by qualified name because a notebook may define the same class again.
    if (registered.__module__, registered.__qualname__) != (method_class.__module__, method_class.__qualname__):
        raise InputError(
            f"{method_class.__qualname__}.name={method_class.name!r} is already used by {registered.__qualname__}."
        )


def _check_declarations(method_class: type[Method]) -> None:
    owner, outputs = method_class.__qualname__, method_class.outputs
    for attribute, base in {"settings_class": MethodSettings, "processor_class": Processor}.items():
        if not (isinstance(declared := getattr(method_class, attribute), type) and issubclass(declared, base)):
            raise InputError(f"{owner}.{attribute} must be a subclass of {base.__name__}, not {declared!r}.")
    for output in outputs.keys() - OUTPUT_CAPABILITIES:
        raise make_unknown_name_error(f"output in {owner}.outputs", output, OUTPUT_CAPABILITIES)
    if not set(Method.outputs["answer"]) <= set(outputs.get("answer", ())):
        raise InputError(f"{owner}.outputs['answer'] must list the prefill's components, with 'decoder' and 'vision'.")
    plan_outputs = [output for output in ("answer", "head") if output in outputs]
    if not isinstance(method_class.plan_output, property) and method_class.plan_output not in plan_outputs:
        raise InputError(f"{owner}.plan_output={method_class.plan_output!r} must be one of {plan_outputs}.")
    component_names = [*Method.outputs["answer"], *method_class.tensor_prefixes]
    used_names = {*(name for names in outputs.values() for name in names), *method_class.loss_components.values()}
    for name in sorted(used_names - set(component_names)):
        raise InputError(f"{owner} uses the component {name!r}, which has no entry in {owner}.tensor_prefixes.")
    for loss in method_class.loss_components.keys() - method_class.loss_names:
        raise make_unknown_name_error(f"loss in {owner}.loss_components", loss, method_class.loss_names)


def _check_capabilities(method_class: type[Method]) -> None:
    """Raises unless every capability that an output needs, or that a class implements in part, is complete."""
    required = {capability: output for output in method_class.outputs for capability in OUTPUT_CAPABILITIES[output]}
    for owner, capabilities in (
        (method_class, METHOD_CAPABILITIES),
        (method_class.processor_class, PROCESSOR_CAPABILITIES),
    ):
        for capability in capabilities:
            members = {name: member for name, member in vars(capability).items() if not name.startswith("_")}
            # A class that inherits from the protocol also inherits its empty members.
            missing = [name for name, member in members.items() if getattr(owner, name, member) is member]
            if missing and (capability in required or len(missing) < len(members) or capability in owner.__mro__):
                reason = f", which the output {required[capability]!r} needs" if capability in required else ""
                raise InputError(
                    f"{owner.__qualname__} must define {' and '.join(missing)} to implement "
                    f"{capability.__name__}{reason}."
                )
