//! A local caller is who the kernel says, and no more.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::accounts::{ADMIN_GROUP, ALICE, BOB, BUILDERS_GROUP, Machine};
use super::caller::{Caller, assert_error, assert_exit};
use super::web::Web;
use crate::harness::has_tool;

#[test]
fn an_ordinary_account_is_an_untrusted_principal_of_its_own_name() {
    let Some(machine) = Machine::start("") else { return };
    let alice = machine.caller(ALICE, &[]);
    let Value::Object(record) = &alice.greeting else { panic!() };
    assert_eq!(
        json!([record["user"], record["trusted"], record["admin"]]),
        json!(["alice", false, false])
    );
    assert!(Web::with(&machine, &alice.new_token()).is_let_in());
    let listed = &machine.ctl_json(&["principal", "list"])["principals"][0];
    assert_eq!(json!([listed["principal"], listed["trusted"]]), json!(["alice", false]));
}

#[test]
fn an_ordinary_account_cannot_administer() {
    let Some(machine) = Machine::start("") else { return };
    let (token, alice) = (machine.trusted("ci"), machine.caller(ALICE, &[BUILDERS_GROUP]));
    alice.new_token();
    let before = machine.ctl_json(&["principal", "list"]);
    for request in [
        json!({"type": "add_principal", "principal": "mine", "trusted": true}),
        json!({"type": "change_principal", "principal": "alice", "trusted": true}),
        json!({"type": "remove_principal", "principal": "ci"}),
        json!({"type": "list_principals"}),
        json!({"type": "new_token", "principal": "ci"}),
        json!({"type": "list_tokens", "principal": "ci"}),
        json!({"type": "status"}),
        json!({"type": "metrics"}),
        json!({"type": "wait"}),
        json!({"type": "add_toolchain"}),
        json!({"type": "remove_toolchain", "id": "0"}),
    ] {
        assert_eq!(alice.ask(request.clone())["code"], "denied", "{request}");
    }
    let id = &machine.ctl_json(&["token", "list", "ci"])["tokens"][0]["id"];
    alice.fail(json!({"type": "revoke_token", "id": id}), "there is no token");
    assert!(Web::with(&machine, &token).is_let_in());
    assert_eq!(machine.ctl_json(&["principal", "list"]), before);
}

#[test]
fn the_admin_group_administers_when_the_kernel_says_that_the_caller_has_it() {
    let Some(machine) = Machine::start("") else { return };
    let many: Vec<u32> = (10_000..12_000).chain([ADMIN_GROUP]).collect();
    let alice = machine.caller(ALICE, &many);
    assert_eq!(alice.greeting["admin"], true);
    alice.succeed(json!({"type": "add_principal", "principal": "ci"}));
    // /etc/group lists bob, but this process of his does not have the group.
    assert_eq!(machine.caller(BOB, &[]).greeting["admin"], false);
    // The primary group counts too.
    machine.set_accounts(&[("carol", ADMIN_GROUP)]);
    assert_eq!(machine.caller(ADMIN_GROUP, &[]).greeting["admin"], true);
}

#[test]
fn a_setting_limits_the_control_socket_to_one_group() {
    let Some(machine) = Machine::start("access.user_group = 'builders'") else { return };
    let outsider = machine.caller(ALICE, &[]);
    assert_error(&outsider.greeting, "only members of the group builders");
    assert_eq!(outsider.receive(), None);
    assert_eq!(machine.caller(ALICE, &[BUILDERS_GROUP]).greeting["type"], "user");
    assert_eq!(machine.caller(BOB, &[ADMIN_GROUP]).greeting["type"], "user");
}

#[test]
fn the_daemons_own_uids_and_uids_without_an_account_are_refused() {
    let Some(machine) = Machine::start("") else { return };
    assert_error(&machine.caller(4242, &[]).greeting, "uid 4242 has no account");
    for daemon in ["shippy-frontend", "shippy-store", "shippy-sandbox"] {
        let status = std::fs::metadata(format!("/proc/{}", machine.daemon(daemon))).unwrap();
        machine.set_accounts(&[(daemon, status.uid())]);
        assert_error(&machine.caller(status.uid(), &[ADMIN_GROUP]).greeting, "own accounts");
    }
}

/// `stranger` has the name or the uid of the trusted principal alice, and must gain nothing by it.
fn assert_is_not_alice(machine: &Machine, stranger: &Caller) {
    let before = machine.ctl_json(&["token", "list", "alice"]);
    assert_eq!(
        json!([stranger.greeting["trusted"], stranger.greeting["name"]]),
        json!([false, ""])
    );
    assert_eq!(stranger.ask(json!({"type": "list_tokens"}))["tokens"], json!([]));
    stranger.ask(json!({"type": "new_token"}));
    stranger.ask(json!({"type": "new_token", "principal": "alice"}));
    stranger.ask(json!({"type": "change", "name": "taken over"}));
    stranger.fail(json!({"type": "revoke_token", "id": before["tokens"][0]["id"]}), "no token");
    stranger.succeed(json!({"type": "delete"}));
    assert_eq!(machine.ctl_json(&["token", "list", "alice"]), before);
    assert_eq!(machine.ctl_json(&["principal", "list"])["principals"][0]["name"], "the first");
}

#[test]
fn an_account_never_becomes_a_principal_that_an_administrator_added() {
    let Some(machine) = Machine::start("") else { return };
    machine.trusted("alice");
    machine.ctl(&["principal", "change", "alice", "--name", "the first"]);
    let account = machine.caller(ALICE, &[]);
    assert_is_not_alice(&machine, &account);
    account.fail(json!({"type": "new_token"}), "the principal alice is not yours");
    machine.ctl(&["principal", "remove", "alice"]);
    account.new_token();
}

#[test]
fn an_account_never_inherits_a_principal_by_its_uid_or_its_name_alone() {
    let Some(machine) = Machine::start("") else { return };
    let alice = machine.caller(ALICE, &[]);
    alice.succeed(json!({"type": "change", "name": "the first"}));
    alice.new_token();
    machine.ctl(&["principal", "trust", "alice"]);
    assert_eq!(alice.record()["trusted"], true);

    machine.set_accounts(&[("mallory", ALICE), ("alice", 2999)]);
    assert_is_not_alice(&machine, &machine.caller(ALICE, &[]));
    assert_is_not_alice(&machine, &machine.caller(2999, &[]));
}

#[test]
fn sudo_u_alice_shippyctl_is_alice_and_no_more() {
    let Some(machine) = Machine::start("").filter(|_| has_tool("sudo")) else { return };
    let run = |account, arguments: &[&str]| machine.sudo_ctl(account, arguments).output().unwrap();
    assert_exit(&run("alice", &["change", "--name", "Alice"]), 0, "");
    let record: Value =
        serde_json::from_slice(&run("alice", &["--json", "whoami"]).stdout).unwrap();
    assert_eq!(
        json!([record["user"], record["name"], record["admin"]]),
        json!(["alice", "Alice", false])
    );
    assert_exit(&run("alice", &["principal", "trust", "alice"]), 4, "only root and the group");
    assert_exit(&run("bob", &["principal", "trust", "alice"]), 0, "");
    assert_eq!(Caller::of(&machine).greeting["name"], "");
}

#[test]
fn every_change_is_logged_to_syslog_with_the_callers_uid() {
    let Some(machine) = Machine::start("") else { return };
    let bob = machine.caller(BOB, &[ADMIN_GROUP]);
    let id = bob.ask(json!({"type": "new_token"}))["id"].clone();
    assert!(machine.syslog_line("made the token").contains("uid 2002 (bob)"));
    for (request, words) in [
        (json!({"type": "change", "name": "Bob"}), r#"changed its own principal: name="Bob""#),
        (json!({"type": "revoke_token", "id": id}), "revoked the token"),
        (json!({"type": "add_principal", "principal": "ci"}), "added the principal ci"),
        (json!({"type": "change_principal", "principal": "ci", "trusted": true}), "trusted=true"),
        (json!({"type": "remove_principal", "principal": "ci"}), "removed the principal ci"),
        (json!({"type": "delete"}), "removed its own principal"),
    ] {
        bob.succeed(request);
        let line = machine.syslog_line(words);
        assert!(line.starts_with("<30>") && line.contains(" shippy-broker["), "{line}");
        assert!(line.contains("uid 2002 (bob)"), "{line}");
    }
}

#[test]
fn an_accounts_name_reaches_logs_and_tables_as_text() {
    let Some(machine) = Machine::start("") else { return };
    machine.set_accounts(&[("eve\x1b[2J", ALICE)]);
    machine.caller(ALICE, &[]).new_token();
    for shown in [machine.syslog_line("made the token"), machine.ctl(&["principal", "list"])] {
        assert!(shown.contains(r"eve\u{1b}[2J") && !shown.contains('\x1b'), "{shown}");
    }
}

#[test]
fn an_accounts_name_reaches_the_metrics_as_one_label() {
    let Some(machine) = Machine::start("limits.share_bytes = 5000") else { return };
    machine.set_accounts(&[("eve\x1b\"} 1\\", ALICE)]);
    assert_eq!(Web::with(&machine, &machine.caller(ALICE, &[]).new_token()).put("blob"), 204);
    let metrics = machine.ctl(&["metrics"]);
    assert!(metrics.contains(r#"limit_bytes{holder="eve\\u{1b}\"} 1\\"} 5000"#), "{metrics}");
}
