"""What the user can type when there is no API key. With a key, none of this is used."""

from typing import Any

from google.genai import types

from adk_longrun.offline import Commands, Exchange, Reply, Situation, call

from . import config

PHRASES = {
    "Build the {target=app} and tell me when it is done": "start_build",
    "Build the {target=broken} target": "start_build",
    "Build the {target=release}": "start_build",
    "What is the status?": "status",
    "Show me the build log": "status",
    "Did the {target=broken} build pass?": "status",
    "Build {target=app}": "start_build",
    "Cancel the build": "cancel",
    "Yes, package it": "answer choice=yes",
    "No, don't": "answer choice=no",
}
JOB_STATUS = {"passed": "done", "running": "in-progress", "queued": "in-progress"}


class Builds(Commands):
    def __call__(self, now: Situation) -> Reply:
        for each in now.calls:  # This agent's own tool takes the place of `check_job`.
            if each.name == "check_build_status" and "build_id" in each.response:
                state = each.response["status"]
                job = {"job_id": each.response["build_id"], "status": JOB_STATUS.get(state, state)}
                each.name = "check_job"
                each.response = each.response | job | {"state": state}
        return super().__call__(now)

    def check(self, now: Situation, job_id: str) -> types.Part:
        return call("check_build_status", build_id=job_id)

    def subject(self, job: Exchange) -> str:
        return f"the {job.args.get('target')} build"

    def outcome(self, job: Exchange, result: Any) -> str:
        if "declined" in result:
            return f"ended without its last step ({result['declined']}), because the answer was no."
        return f"passed all {result['steps']} steps."


rules = Builds(PHRASES, choices={"target": lambda: list(config.load())})
