"""A team's seeded history, acted out in git. The same seed gives every tool the same steps and the same sources."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import workspace
from actors import CI, COMMANDS, GUEST, LAPTOPS, NAMES, Actor, Job
from workspace import Workspace

# How often each kind of step comes in one shuffled deck. A longer replay takes more decks.
DECK = {"edit": 9, "fork": 3, "merge": 5, "pull": 5, "switch": 6, "bump": 1, "worktree": 1}


@dataclass
class Clone:
    """A repository that lasts: a laptop's, or the forge's."""

    actor: Actor
    checkout: Path
    branch: str = "main"
    previous: str = "main"

    def git(self, *arguments: str | Path) -> str:
        return self.actor.git(self.checkout, *arguments)

    def switch(self, branch: str, *options: str) -> None:
        self.git("switch", *options, branch)
        if branch != self.branch:
            self.previous, self.branch = self.branch, branch

    def is_behind(self) -> bool:
        self.git("fetch")
        return bool(self.git("rev-list", "HEAD..origin/main"))


class Team:
    """Each step is a method that changes the repositories and returns its jobs, or none if it cannot happen yet."""

    def __init__(self, folder: Path, source: Workspace, seed: int) -> None:
        self.source, self.random, self.step = source, Random(seed), 0
        self.actors = {name: Actor(name, folder, source) for name in NAMES}
        # The forge merges pull requests, and holds the fork's commits. It builds nothing.
        self.origin, forge = folder / "origin.git", Actor("forge", folder, source)
        self.forge = Clone(forge, shutil.copytree(source.files, forge.projects / "styles"))
        forge.git(folder, "init", "--bare", "--initial-branch=main", self.origin)
        self.forge.git("init", "--initial-branch=main")
        self.forge.git("remote", "add", "origin", self.origin)
        self.push(self.forge)
        self.laptops = [Clone(self.actors[name], self.clone(name, "main")) for name in LAPTOPS]
        # Oldest first.
        self.unmerged: list[str] = []
        self.is_bumped = False

    def jobs(self, steps: int) -> Iterator[Job]:
        """A job must be run before the next is taken. Step 0 is everyone's first build."""
        yield self.pipeline(CI, "main", "builds the first commit")
        for laptop in self.laptops:
            yield self.job(laptop, "clones")
        deck: list[Callable[[], list[Job]]] = []
        for self.step in range(1, steps + 1):
            while not (jobs := self.draw(deck)):
                kinds = [getattr(self, kind) for kind, count in DECK.items() for _ in range(count)]
                deck += self.random.sample(kinds, len(kinds))
            yield from jobs

    def draw(self, deck: list[Callable[[], list[Job]]]) -> list[Job]:
        """Takes the first step that can happen."""
        for step in deck:
            if jobs := step():
                deck.remove(step)
                return jobs
        return []

    def edit(self) -> list[Job]:
        laptop = self.random.choice(self.laptops)
        if not self.is_on_own_branch(laptop):
            self.open_branch(laptop, laptop.actor.name)
        return [self.job(laptop, f"edits {self.push_edit(laptop)} on {laptop.branch}")]

    def fork(self) -> list[Job]:
        self.update_main(self.forge)
        self.open_branch(self.forge, "fork")
        return [self.pipeline(GUEST, self.forge.branch, f"builds a fork's edit of {self.push_edit(self.forge)}")]

    def merge(self) -> list[Job]:
        if not self.unmerged:
            return []
        branch = self.unmerged.pop(0)
        self.update_main(self.forge)
        self.forge.git("pull", "--no-rebase", "--no-ff", "--no-edit", "origin", branch)
        self.forge.git("push", "origin", "main")
        return [self.pipeline(CI, "main", f"builds the merge of {branch}")]

    def pull(self) -> list[Job]:
        if not (behind := [laptop for laptop in self.laptops if laptop.is_behind()]):
            return []
        if self.is_on_own_branch(laptop := self.random.choice(behind)):
            laptop.git("pull", "--no-rebase", "--no-edit", "origin", "main")
            laptop.git("push", "origin", laptop.branch)
        else:
            self.update_main(laptop)
        return [self.job(laptop, f"pulls main into {laptop.branch}")]

    def switch(self) -> list[Job]:
        """Half of the switches go back to the previous branch."""
        laptop = self.random.choice(self.laptops)
        choices = [laptop.previous] if self.random.random() < 0.5 else ["main", *self.unmerged]
        if not (others := [branch for branch in choices if branch != laptop.branch]):
            return []
        laptop.git("fetch")
        laptop.switch(self.random.choice(others))
        return [self.job(laptop, f"switches from {laptop.previous} to {laptop.branch}")]

    def bump(self) -> list[Job]:
        if self.is_bumped:
            return []
        self.is_bumped, laptop = True, self.random.choice(self.laptops)
        self.update_main(laptop)
        (laptop.checkout / "Cargo.lock").write_text(self.source.bumped_lock_file)
        self.push(laptop)
        return [self.job(laptop, f"bumps {workspace.BUMPED} on main"), self.pipeline(CI, "main", "builds the bump")]

    def worktree(self) -> list[Job]:
        laptop, branch = self.random.choice(self.laptops), self.random.choice(["main", *self.unmerged])
        checkout = laptop.actor.projects / f"worktree-{self.step}"
        laptop.git("fetch")
        laptop.git("worktree", "add", "--detach", checkout, f"origin/{branch}")
        return [Job(self.step, f"adds a worktree of {branch}", laptop.actor, checkout, list(COMMANDS))]

    def is_on_own_branch(self, laptop: Clone) -> bool:
        return laptop.branch in self.unmerged and laptop.branch.startswith(f"{laptop.actor.name}/")

    def open_branch(self, clone: Clone, owner: str) -> None:
        clone.switch(f"{owner}/{self.step}", "--create")
        self.unmerged.append(clone.branch)

    def update_main(self, clone: Clone) -> None:
        clone.switch("main")
        clone.git("pull", "--ff-only", "origin", "main")

    def push_edit(self, clone: Clone) -> str:
        """Returns the crate."""
        workspace.edit(clone.checkout, member := self.random.choice(workspace.MEMBERS), self.step)
        self.push(clone)
        return member

    def push(self, clone: Clone) -> None:
        clone.git("add", "--all")
        clone.git("commit", "--message", f"Step {self.step}")
        clone.git("push", "origin", clone.branch)

    def clone(self, name: str, branch: str) -> Path:
        """At the same path each time, as on a CI runner."""
        actor = self.actors[name]
        checkout = actor.projects / "styles"
        # mbx makes `target` a link to a directory in its store.
        for folder in ((checkout / "target").resolve(), checkout):
            shutil.rmtree(folder, ignore_errors=True)
        actor.git(actor.projects, "clone", "--branch", branch, self.origin, checkout)
        return checkout

    def pipeline(self, name: str, branch: str, title: str) -> Job:
        return Job(self.step, title, self.actors[name], self.clone(name, branch), list(COMMANDS))

    def job(self, laptop: Clone, title: str) -> Job:
        """People run some of the commands, in any order."""
        commands = self.random.sample(list(COMMANDS), self.random.randint(1, len(COMMANDS)))
        return Job(self.step, title, laptop.actor, laptop.checkout, commands)
