"""What plain cargo gives for the same sources. Its answers are kept between runs."""

from pathlib import Path

import sources
from actors import COMMANDS, Actor, Job
from bench import TOP, run
from workspace import Workspace

ANSWERS = TOP / "target/team"


class Oracle:
    """Builds in one incremental target directory."""

    def __init__(self, folder: Path, workspace: Workspace) -> None:
        self.actor = Actor("oracle", folder, workspace)
        self.toolchain = run("rustc", "-vV", cwd=self.actor.projects, env=self.actor.variables)
        ANSWERS.mkdir(parents=True, exist_ok=True)

    def output(self, files: sources.Files, command: str) -> str:
        answer = ANSWERS / sources.digest(self.toolchain, COMMANDS[command], files)
        if not answer.exists():
            job = Job(0, "", self.actor, self.check_out(files), [command])
            (partial := answer.with_suffix(".new")).write_text(job.output(command, job.run(command, "cargo")))
            partial.replace(answer)
        return answer.read_text()

    def check_out(self, files: sources.Files) -> Path:
        """No step removes a file."""
        for name, content in files.items():
            file = self.actor.projects / name
            if not file.exists() or file.read_bytes() != content:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        return self.actor.projects
