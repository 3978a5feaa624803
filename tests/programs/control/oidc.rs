//! Signing in as a CI job, and the record of what it made.

use std::process::Command;

use serde_json::{Value, json};
use shippy_api::sign_in::OIDC_PATH;

use super::caller::assert_exit;
use super::issuer::{AUDIENCE, COMMIT, GITHUB, GITLAB, Issuer, base64, now, rule, with};
use super::sign_in::{auth, with_saved_token};
use super::web::Web;
use crate::harness::http::Client;
use crate::harness::unit::Unit;
use crate::harness::{Checkout, TestBox, eventually, has_tool};

fn start() -> Option<(Issuer, TestBox)> {
    let issuer = has_tool("openssl").then(Issuer::start)?;
    let test_box = TestBox::without_toolchain(&issuer.rules());
    Some((issuer, test_box))
}

fn trade(test_box: &TestBox, identity: &str) -> (u16, Value) {
    Web::anonymous(test_box).post(OIDC_PATH, &json!({ "token": identity }))
}

#[track_caller]
fn token_for(test_box: &TestBox, identity: &str) -> String {
    let (_, answer) = trade(test_box, identity);
    answer["token"].as_str().unwrap_or_else(|| panic!("{answer}")).into()
}

#[track_caller]
fn assert_refused(test_box: &TestBox, identity: &str, words: &str) {
    let (status, answer) = trade(test_box, identity);
    assert!(status == 401 && answer["msg"].as_str().unwrap().contains(words), "{words}: {answer}");
}

#[test]
fn a_job_gets_a_short_lived_token_of_its_rules_principal() {
    let Some((issuer, test_box)) = start() else { return };
    for (claims, principal) in [(issuer.github(), "github"), (issuer.gitlab(), "gitlab")] {
        let output = auth(&test_box, &["--oidc"])
            .env("SHIPPY_OIDC_TOKEN", issuer.sign(&claims) + "\r\n")
            .output()
            .unwrap();
        assert_exit(&output, 0, &format!("signed in as {principal}"));
        assert!(with_saved_token(&test_box).is_let_in());
        let token = &test_box.ctl_json(&["token", "list", principal])["tokens"][0];
        assert!(token["expires"].as_u64().unwrap().abs_diff(now() + 7200) < 60, "{token}");
    }
    assert_exit(&auth(&test_box, &["--oidc"]).output().unwrap(), 1, "id-token: write");
    assert_exit(
        &test_box.ctl_command(&["token", "new", "github"]).output().unwrap(),
        1,
        "its rule",
    );
}

#[test]
fn auth_asks_github_for_the_jobs_identity() {
    let Some((issuer, test_box)) = start() else { return };
    let answer = json!({ "value": issuer.sign(&issuer.github()) }).to_string();
    issuer.serve("//job?api-version=2.0&audience=https%3A%2F%2Fcache.example", answer);
    let mut command = auth(&test_box, &["--oidc", "--print", "--audience", AUDIENCE]);
    command.env("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{}//job?api-version=2.0", issuer.url));
    let output = command.env("ACTIONS_ID_TOKEN_REQUEST_TOKEN", "the-runners").output().unwrap();
    assert_exit(&output, 0, "");
    assert!(Web::with(&test_box, String::from_utf8(output.stdout).unwrap().trim()).is_let_in());
    assert_eq!(issuer.heard("Bearer the-runners"), 1);
}

#[test]
fn a_wrong_issuer_audience_time_or_claim_is_refused() {
    let Some((issuer, test_box)) = start() else { return };
    for (changes, words) in [
        (json!({ "iss": format!("{}/", issuer.url) }), "no rule is for the issuer"),
        (json!({ "iss": [issuer.url] }), "with an issuer"),
        (json!({ "aud": "https://another.example" }), "differs in aud"),
        (json!({ "aud": null }), "differs in aud"),
        (json!({ "exp": now() - 30 }), "has expired"),
        (json!({ "exp": null }), "lacks a time"),
        (json!({ "exp": (now() + 300).to_string() }), "lacks a time"),
        (json!({ "nbf": now() + 60 }), "not valid yet"),
        (json!({ "iat": now() + 60 }), "not valid yet"),
        (json!({ "event_name": "pull_request_target" }), "event_name"),
        (json!({ "repository_id": 74 }), "repository_id"),
        (json!({ "ref": ["refs/heads/main"] }), "ref"),
        (json!({ "ref_type": null }), "ref_type"),
    ] {
        assert_refused(&test_box, &issuer.sign(&with(&issuer.github(), changes)), words);
    }
    assert_refused(
        &test_box,
        &issuer.sign(&with(&issuer.gitlab(), json!({ "ref_protected": true }))),
        "ref_protected",
    );
    let twice = issuer.github().to_string().replacen('{', r#"{"ref":"refs/heads/other","#, 1);
    let header = json!({ "alg": "RS256", "kid": "one" });
    assert_refused(&test_box, &issuer.sign_with("one", &header, &twice), "not I-JSON");
    assert!(test_box.log().contains("refused a sign-in: the token has expired"));
    token_for(
        &test_box,
        &issuer.sign(&with(&issuer.github(), json!({ "aud": ["another", AUDIENCE] }))),
    );
}

#[test]
fn only_the_issuers_key_with_its_own_algorithm_signs_a_job_in() {
    let Some((issuer, test_box)) = start() else { return };
    let (claims, header) =
        (issuer.github().to_string(), |algorithm| json!({ "alg": algorithm, "kid": "one" }));
    assert_refused(
        &test_box,
        &issuer.sign_with("forged", &header("RS256"), &claims),
        "did not make",
    );
    assert_refused(
        &test_box,
        &issuer.sign_with("one", &header("RS512"), &claims),
        "for its algorithm",
    );
    let shared = issuer.sign_as(&header("HS256"), &claims, &["-sha256", "-hmac", "AQAB"]);
    assert_refused(&test_box, &shared, "not one of public keys");
    let unsigned =
        format!("{}.{}.", base64(header("none").to_string().as_bytes()), base64(claims.as_bytes()));
    for identity in [&*unsigned, "", "a.b.c"] {
        assert_refused(&test_box, identity, "not a signed");
    }
}

#[test]
fn one_issuer_cannot_grant_anothers_rule() {
    let Some(trusted) = has_tool("openssl").then(Issuer::start) else { return };
    let other = Issuer::start();
    let test_box = TestBox::without_toolchain(
        &(trusted.rules() + &rule(&other.url, "other", "team = 'other'")),
    );
    assert_refused(&test_box, &other.sign(&trusted.github()), "did not make");
    assert_refused(&test_box, &other.sign(&other.github()), "differs in team");
    let (_, answer) =
        trade(&test_box, &other.sign(&with(&other.github(), json!({ "team": "other" }))));
    assert_eq!(answer["principal"], "other");
}

#[test]
fn a_new_key_is_fetched_and_unknown_ones_cause_few_fetches() {
    let Some((issuer, test_box)) = start() else { return };
    token_for(&test_box, &issuer.sign(&issuer.github()));
    issuer.publish(&["two"]);
    token_for(&test_box, &issuer.sign_by("two", &issuer.github()));
    let (dropped, start) = (issuer.sign(&issuer.github()), std::time::Instant::now());
    (0..80).for_each(|_| assert_refused(&test_box, &dropped, "does not publish"));
    assert!(issuer.heard("GET /keys") as u64 <= 5 + start.elapsed().as_secs() / 10);
    assert!(
        test_box.log().matches("refused a sign-in").count() as u64
            <= 60 * (1 + start.elapsed().as_secs() / 50)
    );
    token_for(&test_box, &issuer.sign_by("two", &issuer.github()));
}

#[test]
fn an_issuer_that_cannot_be_believed_is_unavailable() {
    let Some((issuer, test_box)) = start() else { return };
    issuer.calls_itself("https://another.example");
    let (status, answer) = trade(&test_box, &issuer.sign(&issuer.github()));
    assert!(
        status == 503
            && answer["msg"].as_str().unwrap().contains("cannot get the keys")
            && test_box.log().contains("calls itself"),
        "{answer}"
    );
}

#[test]
fn a_rule_that_is_changed_takes_its_tokens_back_and_takes_over_no_principal() {
    let Some((issuer, mut test_box)) = start() else { return };
    test_box.trusted("main");
    let [github, gitlab] =
        [issuer.github(), issuer.gitlab()].map(|it| token_for(&test_box, &issuer.sign(&it)));
    let untrusted = rule(&issuer.url, "main", GITHUB).replace("trusted = true", "");
    test_box.configure(&(untrusted + &rule(&issuer.url, "gitlab", GITLAB)));
    test_box.restart();
    assert!(
        !Web::with(&test_box, &github).is_let_in() && Web::with(&test_box, &gitlab).is_let_in()
    );
    assert_refused(&test_box, &issuer.sign(&issuer.github()), "not one that a rule made");
}

#[test]
fn a_rule_that_becomes_trusted_inherits_no_upload() {
    let Some((issuer, mut test_box)) = start() else { return };
    let trusted = rule(&issuer.url, "ci", GITHUB);
    let ids = [&trusted.replace("trusted = true", ""), &trusted, &trusted].map(|rule| {
        test_box.configure(rule);
        test_box.restart();
        test_box.ctl_json(&["principal", "list"])["principals"][0]["id"].as_u64().unwrap()
    });
    assert!(ids[0] != ids[1] && ids[1] == ids[2], "{ids:?}");
}

#[test]
fn showing_one_identity_again_and_again_pushes_out_no_other_jobs_token() {
    let Some((issuer, test_box)) = start() else { return };
    let (other, identity) =
        (token_for(&test_box, &issuer.sign(&issuer.github())), issuer.sign(&issuer.github()));
    (0..20).for_each(|_| drop(token_for(&test_box, &identity)));
    assert_eq!(
        test_box.ctl_json(&["token", "list", "github"])["tokens"].as_array().unwrap().len(),
        9
    );
    assert!(Web::with(&test_box, &other).is_let_in());
}

#[test]
fn a_rule_that_would_trust_a_forks_job_is_refused_as_the_configuration_is_checked() {
    const HUB: &str = "https://token.actions.githubusercontent.com";
    const LAB: &str = "https://GitLab.com";
    let test_box = TestBox::stopped();
    let check = |config: String| {
        test_box.configure(&config);
        test_box.command().arg("--check").output().unwrap()
    };
    for (issuer, claims) in
        [(HUB, GITHUB), (LAB, GITLAB), ("https://git.example/_services/token", GITHUB)]
    {
        assert_exit(&check(rule(issuer, "ci", claims)), 0, "");
        for left_out in claims.split(", ") {
            let fewer = Vec::from_iter(claims.split(", ").filter(|it| *it != left_out)).join(", ");
            assert_exit(&check(rule(issuer, "ci", &fewer)), 1, "could trust a fork's job");
            assert_exit(&check(rule(issuer, "ci", &fewer).replace("trusted = true", "")), 0, "");
        }
    }
    for (config, words) in [
        (rule(HUB, "ci", &GITHUB.replace("'push'", "'pull_request_target'")), "event_name must be"),
        (rule(HUB, "ci", &GITHUB.replace("heads/main", "pull/1/merge")), "request to merge"),
        (rule(HUB, "ci", &GITHUB.replace("'74'", "74")), "put it in quotes"),
        (rule(HUB, "ci", "").replace("trusted = true", ""), "every job on GitHub"),
        (
            rule(LAB, "ci", &GITLAB.replace("'push'", "'merge_request_event'")),
            "pipeline_source must be",
        ),
        (rule(LAB, "ci", &GITLAB.replace("'true'", "'false'")), "ref_protected must be"),
        (rule("http://issuer.example", "ci", "a = 1"), "with http on loopback"),
        (rule("http://127.0.0.1@issuer.example", "ci", "a = 1"), "with http on loopback"),
        (rule("https://git.example", "ci", ""), "every job of its issuer"),
        (rule("https://gitlab.com/", "ci", GITLAB), "without a slash"),
        (rule(HUB, "ci", &GITHUB.replace("heads/main", "heads/main ")), "with a space"),
        (rule(HUB, "ci", &GITHUB.replace("refs/heads/", "")), "a ref in full"),
        (rule(HUB, "guest:1", GITHUB), "a principal's name"),
        (
            rule(HUB, "ci", GITHUB) + &rule(LAB, "ci", GITLAB).replace("true\n", "false\n"),
            "both a trusted and",
        ),
    ] {
        assert_exit(&check(config), 1, words);
    }
    assert_exit(&check(rule("https://issuer.example", "ci", "a = 1")), 0, "");
}

#[test]
fn results_say_who_made_them_and_are_withdrawn_by_each_part_of_that() {
    let Some((issuer, test_box)) = start() else { return };
    let job = token_for(&test_box, &issuer.sign(&issuer.github()));
    let w = Checkout::new();
    w.library("pub fn f() {}");
    w.prints("1");
    let other = Client::new(&test_box, &test_box.trusted("other"));
    Unit::script("small", "").makes("file", "x").send(&other);
    let publish = || {
        w.copy()
            .with("SHIPPY_DIR", w.scratch(&fastrand::u32(..).to_string()))
            .using(&test_box, &job)
            .build()
    };
    publish();
    let rows = test_box.rows(&["result", "list", "--package", "dep"]);
    let id = test_box.ctl_json(&["token", "list", "github"])["tokens"][0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    let [row] = &rows[..] else { panic!("{rows:?}") };
    let found = ["package", "version", "token", "repository", "commit", "job"]
        .map(|it| row[it].as_str().unwrap());
    assert_eq!(found, ["dep", "0.1.0", &id, "team/app", COMMIT, "4711"]);
    assert!(
        row["bytes"].as_u64().unwrap() > 1000
            && test_box.log().contains(&format!("0.1.0 with the token {id}"))
    );
    assert!(
        test_box.rows(&["result", "list", "--package", "dep", "--version", "0.2.0"]).is_empty()
    );
    for selection in [
        &["--package", "dep", "--version", "0.1.0"][..],
        &["--token", &id],
        &["--repository", "team/app"],
        &["--commit", &COMMIT[..7]],
        &["--job", "4711"],
        &["--min-size", "1KiB"],
    ] {
        publish();
        assert_eq!(test_box.rows(&["result", "list"]).len(), 3);
        test_box.ctl(&[&["result", "withdraw", "--yes"], selection].concat());
        let left = test_box.rows(&["result", "list"]);
        assert!(left.len() == 1 && left[0]["package"] == "small", "{selection:?}: {left:?}");
    }
}

#[test]
fn a_token_shows_its_last_use_also_after_a_restart() {
    let mut test_box = TestBox::without_toolchain("");
    let token = test_box.untrusted("alice");
    let last_used = |test_box: &TestBox| {
        test_box.ctl_json(&["token", "list", "alice"])["tokens"][0]["last_used"].as_u64()
    };
    assert_eq!(last_used(&test_box), None);
    assert!(Web::with(&test_box, &token).is_let_in());
    let used = last_used(&test_box);
    assert!(used.unwrap().abs_diff(now()) < 60);
    test_box.restart();
    assert_eq!(last_used(&test_box), used);
}

#[test]
fn sign_ins_work_again_after_an_issuers_process_has_died() {
    let Some((issuer, test_box)) = start() else { return };
    let signin = test_box.daemon("shippy-signin");
    let child = std::fs::read_to_string(format!("/proc/{signin}/task/{signin}/children")).unwrap();
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(child.trim().parse().unwrap()),
        nix::sys::signal::SIGKILL,
    )
    .unwrap();
    let identity = issuer.sign(&issuer.github());
    eventually("a job signs in", || trade(&test_box, &identity).0 == 200);
}

#[test]
fn the_broker_links_few_crates_and_none_that_parses_a_key() {
    let mut tree = Command::new("cargo");
    tree.args("tree --offline -p shippy-broker -e normal,no-proc-macro --prefix none".split(' '));
    let printed =
        String::from_utf8(tree.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap().stdout)
            .unwrap();
    let crates =
        std::collections::BTreeSet::from_iter(printed.lines().map(|it| it.split(" (").next()));
    assert!((20..70).contains(&crates.len()) && !printed.contains("ssh-key"), "{crates:?}");
}
