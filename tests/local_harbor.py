"""A back end for Harbor that needs no containers. Each command runs in bubblewrap, with a folder as its whole system.

Only Harbor's interpreter imports this. A task's environment/ is copied to /app, and its Dockerfile is not read.
"""

import asyncio
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from harbor.environments.base import BaseEnvironment, ExecResult


class LocalEnvironment(BaseEnvironment):
    @staticmethod
    def type():
        return "local"

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        self.root, self.sessions = Path(tempfile.mkdtemp(dir=os.environ["LOCAL_HARBOR"])), set()
        if (self.environment_dir / "broken").exists():
            raise RuntimeError("The image does not build.")
        shutil.copytree(self.environment_dir, self.root / "app")
        for name in ("tmp", "logs/agent", "logs/verifier", "logs/artifacts"):
            (self.root / name).mkdir(parents=True)

    async def stop(self, delete):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):  # noqa: PTH208
            with suppress(OSError):
                if os.getsid(pid) in self.sessions:
                    os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.root, ignore_errors=True)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        words = ["bwrap", "--unshare-net", "--bind", self.root, "/", "--dev", "/dev", "--chdir", cwd or "/app"]
        words += [word for path in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", path, path)]
        variables, pipe = {"PATH": "/usr/bin:/bin"} | (self._merge_env(env) or {}), asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *words, "bash", "-c", command, env=variables, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self.sessions.add(process.pid)
        stdout, stderr = await asyncio.wait_for(process.communicate(), timeout_sec)
        return ExecResult(stdout=stdout.decode(), stderr=stderr.decode(), return_code=process.returncode)

    def _inside(self, path):
        return self.root / str(path).lstrip("/")

    async def upload_file(self, source_path, target_path):
        shutil.copy(source_path, self._inside(target_path))

    async def upload_dir(self, source_dir, target_dir):
        shutil.copytree(source_dir, self._inside(target_dir), dirs_exist_ok=True)

    async def download_file(self, source_path, target_path):
        shutil.copy(self._inside(source_path), target_path)

    async def download_dir(self, source_dir, target_dir):
        shutil.copytree(self._inside(source_dir), target_dir, dirs_exist_ok=True)
