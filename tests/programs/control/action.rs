//! The GitHub Action and the GitLab template, whose own steps run against a box.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;

use serde_json::json;

use super::caller::assert_exit;
use super::issuer::{AUDIENCE, Issuer, with};
use crate::harness::checkout::SHIPPY;
use crate::harness::{Checkout, TestBox, has_tool};

fn action() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("clients/action")
}

struct Pipeline {
    issuer: Issuer,
    test_box: TestBox,
    w: Checkout,
    /// The action's inputs, by name.
    inputs: HashMap<&'static str, String>,
}

impl Pipeline {
    fn start() -> Option<Self> {
        let issuer = ["curl", "openssl"].into_iter().all(has_tool).then(Issuer::start)?;
        let (test_box, w) = (
            TestBox::start_with(&format!("access.guests = true\n{}", issuer.rules())),
            Checkout::new(),
        );
        let folder = w.scratch("archive");
        // A link keeps the archive small.
        w.sh(&format!("mkdir -p {folder:?}/release; cd {folder:?}; ln -s {SHIPPY:?} release; tar czf client release; sha256sum <client >sum"));
        issuer.serve("/client.tar.gz", fs::read(folder.join("client")).unwrap());
        let inputs = HashMap::from([
            ("inputs.server", test_box.url()),
            ("inputs.client-url", format!("{}/client.tar.gz", issuer.url)),
            ("inputs.client-sha256", fs::read_to_string(folder.join("sum")).unwrap()[..64].into()),
            ("inputs.audience", AUDIENCE.into()),
            ("inputs.fetch", "needed".into()),
            ("github.event.repository.default_branch", "main".into()),
        ]);
        Some(Self { issuer, test_box, w, inputs })
    }

    /// A checkout that nobody has built, on a machine of its own.
    fn job(&self) -> Checkout {
        self.w.prints(&fastrand::u16(..).to_string());
        self.w.cargo("generate-lockfile");
        self.w.copy()
    }

    /// Runs the action's step as a runner would, and then a build. Also returns the job's summary.
    fn github(&self, event: &str, has_identity: bool) -> (Output, String) {
        let (text, mut job) =
            (fs::read_to_string(action().join("action.yml")).unwrap(), self.job());
        let files = job.root.with_extension("runner");
        fs::create_dir(&files).unwrap();
        for name in ["GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY"] {
            job = job.with(name, job.write(files.join(name), ""));
        }
        let mut step = job.command("bash");
        for (name, input) in
            text.lines().filter_map(|it| it.trim().strip_suffix(" }}")?.split_once(": ${{ "))
        {
            step.env(name, &self.inputs[input]);
        }
        step.env("RUNNER_TEMP", &files).env("GITHUB_ACTION_PATH", action());
        step.env("GITHUB_EVENT_NAME", event).env("GITHUB_REF", "refs/heads/main");
        if has_identity {
            let answer = json!({ "value": self.issuer.sign(&with(&self.issuer.github(), json!({ "event_name": event }))) });
            self.issuer.serve("/job?audience=https%3A%2F%2Fcache.example", answer.to_string());
            step.env("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{}/job", self.issuer.url));
            step.env("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "the-runners");
        }
        let set_up = step.args(["-ec", text.split_once("run: ").unwrap().1]).output().unwrap();
        let read = |name| fs::read_to_string(files.join(name)).unwrap();
        if set_up.status.success() {
            let variables = read("GITHUB_ENV");
            assert!(variables.contains("SHIPPY_FETCH=needed\n"));
            let mut build = job.command(Path::new(read("GITHUB_PATH").trim()).join("shippy"));
            build.envs(variables.lines().map(|it| it.split_once('=').unwrap()));
            assert_exit(&build.arg("build").output().unwrap(), 0, " 1 ran");
        }
        (set_up, read("GITHUB_STEP_SUMMARY"))
    }

    fn gitlab(&self, source: &str, protected: &str) -> Output {
        let (text, job) = (fs::read_to_string(action().join("gitlab.yml")).unwrap(), self.job());
        let claims = with(
            &self.issuer.gitlab(),
            json!({ "pipeline_source": source, "ref_protected": protected }),
        );
        let mut script = job.command("sh");
        script
            .env("SHIPPY_SERVER", &self.inputs["inputs.server"])
            .env("CLIENT_URL", &self.inputs["inputs.client-url"]);
        script
            .env("CLIENT_SHA256", &self.inputs["inputs.client-sha256"])
            .env("TMPDIR", job.scratch(""));
        script
            .env("CI_PIPELINE_SOURCE", source)
            .env("CI_COMMIT_BRANCH", "main")
            .env("CI_DEFAULT_BRANCH", "main");
        script.env("SHIPPY_OIDC_TOKEN", self.issuer.sign(&claims));
        script
            .args(["-ec", &format!("{}shippy build", text.split_once("- |").unwrap().1)])
            .output()
            .unwrap()
    }

    /// How many results there are that trusted jobs published, and that the box made.
    fn published(&self) -> [usize; 2] {
        self.test_box.wait();
        let rows = self.test_box.rows(&["result", "list"]);
        ["principal", "box"]
            .map(|kind| rows.iter().filter(|it| it["maker"]["kind"] == kind).count())
    }
}

#[test]
fn the_action_writes_as_the_main_branch_or_as_a_guest_and_says_which() {
    let Some(mut pipeline) = Pipeline::start() else { return };
    let warns = |output: &Output| String::from_utf8_lossy(&output.stdout).contains("::warning::");
    for (event, has_identity, says, is_warned, published) in [
        ("push", true, "as this job.", false, [1, 0]),
        ("pull_request", false, "as a guest.", false, [1, 1]),
        ("pull_request_target", true, "as a guest.", false, [1, 2]),
        ("push", false, "although this is the main branch", true, [1, 3]),
    ] {
        let (output, summary) = pipeline.github(event, has_identity);
        assert!(summary.contains(says) && summary.contains("1 ran"), "{summary}{output:?}");
        assert_eq!((warns(&output), pipeline.published()), (is_warned, published), "{event}");
    }
    pipeline.test_box.stop();
    let (output, summary) = pipeline.github("push", true);
    assert!(warns(&output) && summary.contains("could not sign in"), "{summary}");
}

#[test]
fn the_template_writes_as_the_main_branch_or_as_a_guest_and_says_which() {
    let Some(pipeline) = Pipeline::start() else { return };
    for (source, protected, is_warned, published) in [
        ("push", "true", false, [1, 0]),
        ("merge_request_event", "false", false, [1, 1]),
        ("push", "false", true, [1, 2]),
    ] {
        let output = pipeline.gitlab(source, protected);
        assert_exit(&output, 0, " 1 ran");
        let warns =
            String::from_utf8_lossy(&output.stderr).contains("although this is the main branch");
        assert_eq!((warns, pipeline.published()), (is_warned, published), "{source}");
    }
}

#[test]
fn neither_runs_a_client_with_another_digest() {
    let Some(mut pipeline) = Pipeline::start() else { return };
    pipeline.inputs.insert("inputs.client-sha256", "0".repeat(64));
    let (github, _) = pipeline.github("push", true);
    assert!(
        !github.status.success() && String::from_utf8_lossy(&github.stdout).contains("SHA-256")
    );
    assert_exit(&pipeline.gitlab("push", "true"), 1, "did NOT match");
    assert_eq!(pipeline.issuer.heard("/keys"), 0);
}

#[test]
fn actionlint_finds_the_action_and_the_manuals_workflow_clean() {
    if !has_tool("actionlint") {
        return;
    }
    let (w, page) =
        (Checkout::new(), fs::read_to_string(action().join("../../man/shippy-ci.7.md")).unwrap());
    let workflow = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
    // actionlint checks an action, and the inputs that it is given, only if it is in the repository.
    assert!(workflow.contains("uses: ./.github/actions/shippy"));
    w.write(".github/workflows/test.yml", workflow);
    w.sh(&format!(
        "git init -q; mkdir .github/actions; cp -r {:?} .github/actions/shippy",
        action()
    ));
    let lint = w.command("actionlint").output().unwrap();
    assert!(lint.status.success(), "{lint:?}");
}
