"""The `upload` command."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from yolo_postopt.integrations.mlflow.bundle import ModelBundle, create_bundle
from yolo_postopt.integrations.mlflow.studies import StudyRecord, log_study, read_study_record
from yolo_postopt.options import UploadOptions
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.validation import parse_path_list


@accept_options(UploadOptions)
def upload(options: UploadOptions) -> None:
    """Log a finished study to MLflow.

    Returns:
        None.

    Raises:
        PostoptError: If the study's files are invalid, the weights are not those that were tuned, or the store
            cannot be written.
    """
    study = read_study_record(Path(options.study), log_images=options.log_images)
    with _copy_weights(study, options) as bundle:
        log_study(study, bundle, options.register_model)


def _copy_weights(study: StudyRecord, options: UploadOptions) -> AbstractContextManager[ModelBundle | None]:
    """Return the context of the model's bundle, which is None if no model is to be logged."""
    if not options.model_option:
        if options.model is not None:
            raise PostoptError("model= needs log_model=True or register_model=")
        return nullcontext()
    if "model" not in study.settings:
        raise PostoptError(f"{options.model_option}= needs a model, but this is a study of predictions=")
    models = parse_path_list(study.settings["model"] if options.model is None else options.model)
    for model in models:
        if isinstance(model, str | Path) and not Path(model).exists():  # Ultralytics might download another file
            raise PostoptError(f"the model '{model}' does not exist; pass the tuned model as model=")
    return create_bundle(models, study.settings.get("task"), study.model_fingerprint)
