"""What a script learns from: its reward and its teachers."""

from pathlib import Path

from inphase._engine import InputError
from inphase.config.rl_options import is_url
from inphase.rewards.graders import find_grader, from_rm_type
from inphase.slime.settings import Settings
from inphase.slime.weights import hugging_face_folder


def asks_remote_teacher(s: Settings) -> bool:
    """slime's stock pair of functions, which fetch a teacher's scores and pay no reward."""
    names = ("custom-rm-path", "custom-reward-post-process-path")
    return all("on_policy_distillation" in s.word(name).split(".")[-2:-1] for name in names)


def find_reward(s: Settings) -> None:
    if asks_remote_teacher(s):
        return
    if post_process := s.word("custom-reward-post-process-path"):
        s.set("post_process_hook", post_process, "--custom-reward-post-process-path")
    if function := s.word("custom-rm-path"):
        s.set("reward", function, "--custom-rm-path")
    elif s.word("rm-type") == "remote_rm":
        s.set("reward", _url(s), "--rm-url")
    elif rm_type := s.word("rm-type"):
        if find_grader(from_rm_type(rm_type)) is None:
            s.lacks(f"rm-type {rm_type}", "give a function of your own by --custom-rm-path")
        s.set("reward", from_rm_type(rm_type), "--rm-type")


def find_teacher(s: Settings) -> None:
    if s.value("distill_top_k"):
        _check_top_k(s)
    if asks_remote_teacher(s):
        s.values["algorithm"] = "distill"
        urls = _named_urls(s)
        s.set("teacher", urls.pop("default", "") or _url(s), "--rm-url")
        if urls:
            s.set("teacher_urls", urls, "--opd-teacher-urls")
    elif "use-opd" not in s.given:
        return
    elif "opd-teacher-load" in s.given:
        s.set("teacher", _local_teacher(s), "--opd-teacher-load")
    elif "teacher" not in s.values:
        s.lacks("use-opd", "pass the teacher's folder or its /generate URL to --teacher")


def _check_top_k(s: Settings) -> None:
    usual = {
        "opd-top-k-strategy": ("only-student", "only_stu"),
        "opd-reward-weight-mode": ("student_p",),
    }
    for name, known in usual.items():
        if s.word(name, known[0]) not in known:
            s.lacks(f"{name} {s.word(name)}", f"use {known[0]}")


def _local_teacher(s: Settings) -> str:
    """Unlike --ref-load, it is seldom the starting model, even where it does not exist yet."""
    name = s.word("opd-teacher-load")
    if name == s.word("ref-load") or Path(name).exists():
        return hugging_face_folder(s, "opd-teacher-load")
    return name


def _named_urls(s: Settings) -> dict[str, str]:
    pairs = [word.partition("=") for word in s.given.get("opd-teacher-urls", [])]
    urls = {name: url for name, _, url in pairs}
    if len(urls) < len(pairs) or not all(map(is_url, urls.values())):
        raise InputError("--opd-teacher-urls takes NAME=URL, with each name once")
    if urls and "default" not in urls and "rm-url" not in s.given:
        raise InputError("--opd-teacher-urls needs default=URL, for rows that name no teacher")
    return urls


def _url(s: Settings) -> str:
    if not is_url(s.word("rm-url")):
        raise InputError("this reward needs --rm-url, with the server's URL")
    return s.word("rm-url")
