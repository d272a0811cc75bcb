"""FastDeploy's plugin hooks. They do nothing unless HPU_RUNNER_BACKEND names a back end.

FastDeploy has no hook for a Gaudi runner, so two that exist for other purposes are used for when
they run: in every one of its processes, and without swallowing errors.
"""

from hpu_runner.integrations import chosen_backend


def on_import() -> None:
    """Entry point in `fastdeploy.reasoning_parser_plugins`: runs during `import fastdeploy`."""
    if chosen_backend():
        from hpu_runner.integrations.fastdeploy import patches

        patches.apply_early()


def on_configure() -> None:
    """Entry point in `fastdeploy.model_register_plugins`: runs as a model's config is read."""
    if chosen_backend():
        from hpu_runner.integrations.fastdeploy import patches

        patches.apply()
