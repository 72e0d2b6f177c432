"""Finds the settings of a bucket that would make a long run cost more than its user expects."""

from workers.io.object_store import Files


def store_warnings(files: Files, existing: str) -> list[str]:
    """`existing` is a file that has been written there."""
    warnings = []
    if setting := files.keeps_deleted_files(existing):
        remedy = "Add a lifecycle rule that expires old versions" if setting == "versioning" else "Turn it off"
        warnings.append(
            f"The bucket has {setting}, so deleted checkpoints stay in it, and you pay for them whatever `keep` says. "
            f"{remedy}, or use another bucket."
        )
    if files.forbids_deleting():
        warnings.append(
            "The store does not let you delete files, so every checkpoint will stay. "
            "Ask for the permission, which on S3 is s3:DeleteObject."
        )
    return warnings
