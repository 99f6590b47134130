"""Running survey jobs on a Dask cluster with a shared file system."""

from collections.abc import Iterator, Sequence

from uw_d2.errors import UserError, require_extra
from uw_d2.survey.job import Job
from uw_d2.survey.measurements import ResultRow
from uw_d2.utils.logger import log_info
from uw_d2.utils.plugins import get_plugin_sources, import_plugins

_CONNECT_TIMEOUT_SECONDS = 10


def run_on_cluster(jobs: Sequence[Job], address: str) -> Iterator[tuple[Job, ResultRow | str]]:
    """Submit ``jobs`` to the scheduler at ``address``, and yield them in order of completion.

    Each comes with its result or error message. Dask reassigns a dead worker's job, which then
    resumes from its frame store.
    """
    require_extra("cluster", "distributed")
    from distributed import Client, as_completed

    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot connect to a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            log_info(f"Waiting for workers to join {address}.")
        plugins = get_plugin_sources()
        futures = {client.submit(_run_on_worker, job, plugins, pure=False): job for job in jobs}
        for future in as_completed(futures, loop=client.loop):
            job = futures[future]
            try:
                yield job, future.result()
            except Exception as error:  # One worker's failure must not discard the other results.
                yield job, f"{job.source.name}: failed on the cluster ({error!r})."


def _run_on_worker(job: Job, plugins: list[str]) -> ResultRow | str:
    if not job.survey_directory.is_dir():
        return (
            f"{job.source.name}: a worker cannot access the output directory "
            f"{job.survey_directory}. Use a shared file system."
        )
    import_plugins(plugins)
    return job.run()
