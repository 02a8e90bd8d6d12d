"""adlfs, with paths that are taken literally and a credential that environment variables cannot override."""

import asyncio
from contextlib import suppress
from itertools import batched, groupby
from typing import Any, NamedTuple

from adlfs import AzureBlobFileSystem
from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ResourceNotFoundError
from azure.identity.aio import ClientSecretCredential, ManagedIdentityCredential, WorkloadIdentityCredential
from azure.storage.blob.aio import BlobServiceClient
from fsspec.asyn import sync

_CREDENTIAL_TYPES = {
    "key": AzureNamedKeyCredential,
    "sas": AzureSasCredential,
    "client_secret": ClientSecretCredential,
    "managed_identity": ManagedIdentityCredential,
    "workload_identity": WorkloadIdentityCredential,
}
_MAX_CONCURRENT_DELETES = 64


class Credential(NamedTuple):
    kind: str
    arguments: dict[str, str]


class BlobFileSystem(AzureBlobFileSystem):
    """Paths have the form `container/blob`."""

    def __init__(self, account: str, endpoint: str, credential: Credential | None) -> None:
        self._endpoint, self._explicit_credential = endpoint, credential
        host, is_anonymous = endpoint.partition("://")[2], True if credential else None  # builds no default chain
        super().__init__(account, account_host=host, anon=is_anonymous, use_listings_cache=False)

    def do_connect(self) -> None:
        if not (credential := self._explicit_credential):
            return super().do_connect()
        self.service_client = BlobServiceClient(
            self._endpoint, _CREDENTIAL_TYPES[credential.kind](**credential.arguments)
        )

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """adlfs parses every path as a URL, which truncates it at `#`."""
        return path.lstrip("/")

    async def _find(self, path: str, withdirs: bool = False, detail: bool = False, **options: Any) -> Any:
        """For a file, adlfs ignores `detail`."""
        infos = await super()._find(path, withdirs=withdirs, detail=True, **options)
        infos = infos if isinstance(infos, dict) else {path: await self._info(path)}
        return infos if detail else list(infos)

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        sync(self.loop, self._remove_tree, path)

    async def _remove_tree(self, path: str) -> None:
        """Delete the deepest blobs first, since a hierarchical namespace refuses to delete a non-empty directory.

        adlfs stops at the first directory that has no marker, and leaves the markers of the others.
        """
        container, blob, _ = self.split_path(path)
        client = self.service_client.get_container_client(container)

        async def delete_blob(name: str) -> None:
            with suppress(ResourceNotFoundError):
                await client.delete_blob(name)

        names = [name async for name in client.list_blob_names(name_starts_with=f"{blob}/")]
        names = sorted([blob, *names], key=_get_depth, reverse=True)
        for _, level in groupby(names, _get_depth):
            for batch in batched(level, _MAX_CONCURRENT_DELETES):
                await asyncio.gather(*map(delete_blob, batch))


def _get_depth(name: str) -> int:
    return name.count("/")
