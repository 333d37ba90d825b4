"""A real Orthanc as the PACS."""

import json
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path

import requests
from pydicom import dcmread

from tests.support.node_harness import allocate_port, run_server
from tests.support.prerequisites import skip_or_fail

DICOMWEB = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


class Orthanc:
    """An Orthanc server that has the node configured as the modality `cotbox`."""

    def __init__(self, directory, node_port, **settings):
        if not DICOMWEB.exists():
            skip_or_fail("orthanc-dicomweb is not installed")
        self.directory, self.port, self.http_port = directory, allocate_port(), allocate_port()
        self.address, self.root = f"ORTHANC@127.0.0.1:{self.port}", f"http://127.0.0.1:{self.http_port}"
        self.url = f"{self.root}/dicom-web"
        self.session = requests.Session()
        self.session.trust_env = False
        self.settings = {
            "StorageDirectory": str(directory / "storage"),
            "IndexDirectory": str(directory / "storage"),
            "DicomPort": self.port,
            "HttpPort": self.http_port,
            "DicomModalities": {"cotbox": ["COTBOX", "127.0.0.1", node_port]},
            "Plugins": [str(DICOMWEB)],
            **settings,
        }

    def __enter__(self):
        self.directory.mkdir(parents=True)
        (self.directory / "orthanc.json").write_text(json.dumps(self.settings))
        with ExitStack() as stack:
            stack.enter_context(self.session)
            stack.enter_context(
                run_server("Orthanc", self.directory / "orthanc.json", port=self.http_port, directory=self.directory)
            )
            self.close = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self.close()

    def send_request(self, method, path, **options):
        response = self.session.request(method, self.root + path, timeout=60, **options)
        response.raise_for_status()
        return response

    def upload_dataset(self, dataset):
        """Return Orthanc's id of the dataset's study."""
        dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
        return self.send_request("POST", "/instances", data=buffer.getvalue()).json()["ParentStudy"]

    def list_reports(self, study):
        instances = self.send_request("GET", f"/studies/{study}/instances").json()
        datasets = (
            dcmread(BytesIO(self.send_request("GET", f"/instances/{each['ID']}/file").content)) for each in instances
        )
        return [each for each in datasets if each.Modality == "SR"]
