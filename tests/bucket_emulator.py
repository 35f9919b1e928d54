"""gcp-storage-emulator on loopback, with the two features that TensorStore misses in it."""

import contextlib
import http.server
from http import HTTPStatus

from gcp_storage_emulator.exceptions import NotFound
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

PORT = 9023  # The network namespace is ours alone.


def generation(request, storage, name):
    with contextlib.suppress(NotFound):
        return storage.get_file_obj(request.params["bucket_name"], name)["generation"]
    return "0"


def download_with_generation(request, response, storage, download=objects.download):
    download(request, response, storage)
    response["x-goog-generation"] = generation(request, storage, request.params["object_id"])


def upload_if_unchanged(request, response, storage, upload=objects._media_upload):
    now = generation(request, storage, request.query["name"][0])
    if request.query.get("ifGenerationMatch", [now]) == [now]:
        upload(request, response, storage)
    else:
        _ = request.data  # The client sends all of it before it listens.
        response.status = HTTPStatus.PRECONDITION_FAILED


if __name__ == "__main__":
    objects.download, objects._media_upload = download_with_generation, upload_if_unchanged
    http.server.HTTPServer.request_queue_size = 1024  # TensorStore opens many connections at once.
    create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket").start()
    print("ready", flush=True)
