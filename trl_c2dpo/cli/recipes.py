"""Finding and reading YAML configs, the packaged recipes among them."""

from pathlib import Path

import yaml

from ..errors import InputError, did_you_mean

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"  # wheel or checkout
# Keys whose file or folder is also looked for in the config's folder, and among the recipes.
PATH_KEYS = ("deepspeed", "fsdp_config", "dataset_name", "chat_template_path")


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def find(name: str) -> Path:
    given = Path(name).expanduser()
    packaged = [FOLDER / f"{given.stem}.yaml"] if str(given.parent) in (".", "recipes") else []
    for path in [given, *packaged]:
        if path.is_file():
            return path
    known = names()
    raise InputError(
        f"`{name}` is no file, and no recipe.{did_you_mean(given.stem, known)} Recipes: {', '.join(known)}."
    )


def read_config(name: str) -> dict[str, object]:
    """The settings in a YAML file or a packaged recipe. A file that it names may lie beside it."""
    path = find(name)
    try:
        with path.open("rb") as file:
            loader = yaml.SafeLoader(file)
            node = loader.get_single_node()
            if not isinstance(node, yaml.MappingNode):
                raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise InputError(f"{path}, line {key.start_mark.line + 1}: `{key.value}` is set twice. Keep one.")
                seen.add(str(key.value))
            config = {str(key): value for key, value in loader.construct_document(node).items()}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    for key in PATH_KEYS:
        if isinstance(value := config.get(key), str) and not Path(value).exists():
            beside = (folder / value for folder in (path.parent, FOLDER))
            config[key] = next((str(found.resolve()) for found in beside if found.exists()), value)
    return config
