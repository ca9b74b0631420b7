"""Every public function and class, by the name that a user types after `mechrl.`."""

import inspect

import mechrl


def public(module=mechrl, prefix=""):
    found = {}
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member) and hasattr(member, "__all__"):
            found |= public(member, f"{prefix}{name}.")
        elif inspect.isfunction(member) or inspect.isclass(member):
            found[prefix + name] = member
    return found


def functions():
    return {name: member for name, member in public().items() if inspect.isfunction(member)}
