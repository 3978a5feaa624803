//! People's records in a real slapd, on the loopback of a network that is the test's own.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Output};

use serde_json::json;
use tempfile::TempDir;

use super::accounts::{ALICE, BOB, Machine};
use super::caller::{Caller, assert_error, assert_exit};
use super::sign_in::{auth, with_saved_token};
use super::ssh::Key;
use super::web::Web;
use crate::harness::network::{Running, leave_the_machines};
use crate::harness::{eventually, has_tool, is_root};

const SERVER: &str = r#"
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
include /etc/ldap/schema/inetorgperson.schema
attributetype ( 1.3.6.1.4.1.24552.500.1.1.1.13 NAME 'sshPublicKey' EQUALITY octetStringMatch SYNTAX 1.3.6.1.4.1.1466.115.121.1.40 )
objectclass ( 1.3.6.1.4.1.24552.500.1.1.2.0 NAME 'ldapPublicKey' SUP top AUXILIARY MAY sshPublicKey )
modulepath /usr/lib/ldap
moduleload back_mdb
TLSCertificateFile server.pem
TLSCertificateKeyFile server.key
database mdb
suffix o=team
rootdn cn=box,o=team
rootpw the-password
directory .
"#;

struct Directory {
    folder: TempDir,
    server: Option<Running>,
}

impl Directory {
    /// It has alice, with her uid, and bob.
    fn start() -> Option<Self> {
        (is_root()
            && ["ip", "ldapmodify", "openssl", "slapd", "ssh-keygen"].into_iter().all(has_tool))
        .then_some(())?;
        leave_the_machines();
        let mut directory = Self { folder: tempfile::tempdir().unwrap(), server: None };
        // AppArmor's profile for the packaged path would keep it from this folder.
        directory.sh(r#"cp "$(command -v slapd)" .; ip address add 10.0.0.1/32 dev lo
            for name in server other; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a \
                -addext subjectAltName=IP:10.0.0.1 -addext basicConstraints=CA:FALSE -keyout $name.key -out $name.pem; done"#);
        fs::write(directory.path().join("slapd.conf"), SERVER).unwrap();
        fs::write(directory.path().join("password"), "the-password\r\n").unwrap();
        directory.resume();
        directory.change("dn: o=team\nobjectClass: organization\no: team");
        directory.add("alice", ALICE);
        directory.add("bob", BOB);
        Some(directory)
    }

    fn path(&self) -> &Path {
        self.folder.path()
    }

    fn attempt(&self, script: &str) -> Output {
        Command::new("sh").args(["-ec", script]).current_dir(self.path()).output().unwrap()
    }

    fn sh(&self, script: &str) -> String {
        let output = self.attempt(script);
        assert_exit(&output, 0, "");
        String::from_utf8(output.stdout).unwrap()
    }

    fn resume(&mut self) {
        let mut slapd = Command::new(self.path().join("slapd"));
        slapd
            .args(["-d0", "-fslapd.conf", "-h", "ldap://0.0.0.0 ldaps://0.0.0.0"])
            .current_dir(self.path());
        slapd.stderr(File::create(self.path().join("log")).unwrap());
        self.server = Some(Running(slapd.spawn().unwrap()));
        eventually("slapd answers", || {
            self.attempt("ldapwhoami -x -H ldap://127.0.0.1").status.success()
        });
    }

    fn change(&self, ldif: &str) {
        fs::write(self.path().join("change"), ldif).unwrap();
        self.sh("ldapmodify -ax -H ldap://127.0.0.1 -D cn=box,o=team -w the-password -f change");
    }

    fn add(&self, user: &str, uid: u32) {
        self.change(&format!(
            "dn: uid={user},o=team\nobjectClass: inetOrgPerson\nobjectClass: posixAccount\nuid: {user}\ncn: a\nsn: a\n\
             displayName: First {user}\nmail: kept@team.example\nuidNumber: {uid}\ngidNumber: 1\nhomeDirectory: /"
        ));
    }

    fn give_keys(&self, user: &str, lines: &[&str]) {
        let keys = String::from_iter(lines.iter().map(|it| format!("sshPublicKey: {it}\n")));
        self.change(&format!("dn: uid={user},o=team\nchangetype: modify\nadd: objectClass\nobjectClass: ldapPublicKey\n-\nadd: sshPublicKey\n{keys}"));
    }

    fn remove(&self, user: &str) {
        self.change(&format!("dn: uid={user},o=team\nchangetype: delete"));
    }

    fn entry(&self, user: &str) -> String {
        self.sh(&format!(
            "ldapsearch -x -LLL -o ldif-wrap=no -H ldap://127.0.0.1 -b o=team uid={user}"
        ))
    }

    fn machine_at(&self, url: &str, more: &str) -> Machine {
        let password = self.path().join("password");
        let table = format!(
            "[ldap]\nurl = '{url}'\nbase = 'o=team'\nbind_dn = 'cn=box,o=team'\npassword_file = {password:?}"
        );
        Machine::start(&format!("{table}\ncheck_seconds = 1\n{more}")).unwrap()
    }

    fn machine(&self, more: &str) -> Machine {
        self.machine_at("ldap://127.0.0.1", more)
    }
}

fn signs_in(machine: &Machine, user: &str, key: &Key) -> Output {
    auth(machine, &[user, "--key", key.private.to_str().unwrap()]).output().unwrap()
}

fn greeting(machine: &Machine, uid: u32) -> serde_json::Value {
    machine.connect_as(uid, &[]).recv().unwrap().unwrap().0
}

fn alice(machine: &Machine) -> Caller {
    Caller::greeted_on(machine.connect_as(ALICE, &[]))
}

#[test]
fn a_record_comes_from_the_directory_and_a_change_goes_there_and_keeps_the_rest() {
    let Some(directory) = Directory::start() else { return };
    let machine = directory.machine("");
    let key = Key::new(&machine, "key");
    assert_eq!(greeting(&machine, ALICE)["name"], "First alice");
    alice(&machine).succeed(json!({ "type": "change", "pubkeys": [key.line()] }));
    assert!(directory.entry("alice").contains("displayName: First alice"));
    let name = r"A*)(uid=bob, \+#";
    alice(&machine).succeed(json!({ "type": "change", "name": name }));
    let (entry, record) = (directory.entry("alice"), greeting(&machine, ALICE));
    assert!([name, &key.line(), "mail: kept@"].iter().all(|it| entry.contains(it)), "{entry}");
    assert_eq!((&record["name"], &record["pubkeys"]), (&json!(name), &json!([key.line()])));
    assert_exit(&signs_in(&machine, "alice", &key), 0, "signed in as alice");

    machine.ctl(&["principal", "change", "alice", "--name", "By an administrator"]);
    assert!(
        directory.entry("alice").contains("By an administrator")
            && directory.entry("bob").contains("First bob")
    );
    alice(&machine).succeed(json!({ "type": "change", "name": "", "pubkeys": [] }));
    assert!(
        !with_saved_token(&machine).is_let_in()
            && !directory.entry("alice").contains("sshPublicKey")
    );
}

#[test]
fn a_key_in_the_directory_signs_in_its_person_and_nobody_else() {
    let Some(directory) = Directory::start() else { return };
    let machine = directory.machine("");
    let [key, restricted] = ["key", "restricted"].map(|it| Key::new(&machine, it));
    directory.add("ci", 5000);
    machine.trusted("ci");
    for user in ["alice", "ci"] {
        directory.give_keys(
            user,
            &["not a key", &format!("from=\"10.1.1.1\" {}", restricted.line()), &key.line()],
        );
    }
    for user in ["bob", "ci", "ALICE", "ali*", "alice)(uid=*"] {
        assert_exit(&signs_in(&machine, user, &key), 1, "no principal");
    }
    assert_exit(&signs_in(&machine, "alice", &restricted), 1, "no principal");
    assert_exit(&signs_in(&machine, "alice", &key), 0, "signed in as alice");
    assert_eq!(
        alice(&machine).ask(json!({ "type": "list_tokens" }))["tokens"].as_array().unwrap().len(),
        1
    );
    alice(&machine).succeed(json!({ "type": "change", "pubkeys": [key.line()] }));
    assert!(directory.entry("alice").contains("from="));
    directory.change("dn: uid=alice,o=team\nchangetype: modify\ndelete: sshPublicKey");
    assert_exit(&signs_in(&machine, "alice", &key), 1, "no principal");
    eventually("the key's token goes", || !with_saved_token(&machine).is_let_in());
}

#[test]
fn an_account_with_another_uid_is_not_the_person_of_its_name() {
    let Some(directory) = Directory::start() else { return };
    directory.remove("alice");
    directory.add("alice", 5000);
    let machine = directory.machine("delete_entries = true");
    assert_eq!(greeting(&machine, ALICE)["name"], "");
    alice(&machine).succeed(json!({ "type": "change", "name": "Only here" }));
    alice(&machine).succeed(json!({ "type": "delete" }));
    assert!(directory.entry("alice").contains("First alice"));
}

#[test]
fn whoever_leaves_the_directory_loses_their_tokens_and_a_namesake_inherits_nothing() {
    let Some(directory) = Directory::start() else { return };
    let machine = directory.machine("");
    let (token, kept) = (alice(&machine).new_token(), machine.untrusted("robot"));
    machine.ctl(&["principal", "trust", "alice"]);
    let early = alice(&machine);
    directory.remove("alice");
    eventually("her token goes", || !Web::with(&machine, &token).is_let_in());
    early.fail(json!({ "type": "new_token", "principal": "alice" }), "no longer in the directory");
    for request in ["delete", "new_token"] {
        alice(&machine).fail(json!({ "type": request }), "no longer in the directory");
    }
    directory.add("alice", ALICE);
    assert_eq!(greeting(&machine, ALICE)["trusted"], false);
    eventually("the new alice gets a token", || {
        alice(&machine).ask(json!({ "type": "new_token" }))["type"] == "token"
    });
    assert!(
        greeting(&machine, ALICE)["trusted"] == false && Web::with(&machine, &kept).is_let_in()
    );
}

#[test]
fn a_new_entry_takes_neither_an_accounts_trust_nor_its_name() {
    let Some(directory) = Directory::start() else { return };
    directory.remove("alice");
    let machine = directory.machine("");
    let key = Key::new(&machine, "key");
    alice(&machine).new_token();
    machine.ctl(&["principal", "trust", "alice"]);
    directory.remove("bob");
    for (user, uid) in [("alice", ALICE), ("root", 0), ("bob", 5000)] {
        directory.add(user, uid);
        directory.give_keys(user, &[&key.line()]);
    }
    assert_exit(&signs_in(&machine, "alice", &key), 0, "signed in as alice");
    assert_eq!(greeting(&machine, ALICE)["trusted"], false);
    for user in ["root", "bob"] {
        assert_exit(&signs_in(&machine, user, &key), 1, "no principal");
    }
}

#[test]
fn a_search_that_finds_nobody_at_all_is_an_outage() {
    let Some(directory) = Directory::start() else { return };
    let machine = directory.machine("filter = '(objectClas=inetOrgPerson)'");
    assert_error(&greeting(&machine, ALICE), "nobody at all is found");
}

#[test]
fn delete_removes_the_entry_only_if_the_operator_chose_that() {
    let Some(directory) = Directory::start() else { return };
    for (setting, stays) in [("", true), ("delete_entries = true", false)] {
        let machine = directory.machine(setting);
        let token = alice(&machine).new_token();
        alice(&machine).succeed(json!({ "type": "delete" }));
        assert!(!Web::with(&machine, &token).is_let_in());
        assert_eq!(directory.entry("alice").contains("alice"), stays);
    }
}

#[test]
fn an_outage_is_unavailable_and_costs_no_token_and_no_administrator() {
    let Some(mut directory) = Directory::start() else { return };
    let machine = directory.machine("");
    let key = Key::new(&machine, "key");
    directory.give_keys("alice", &[&key.line()]);
    let (early, token) = (alice(&machine), alice(&machine).new_token());
    directory.server = None;
    for answer in [greeting(&machine, ALICE), early.ask(json!({ "type": "change", "name": "a" }))] {
        assert_error(&answer, "the directory is unavailable");
        assert_eq!(answer["code"], "unavailable");
    }
    assert_exit(&signs_in(&machine, "alice", &key), 1, "the directory is unavailable");
    let bob = Caller::greeted_on(machine.connect_as(BOB, &[super::accounts::ADMIN_GROUP]));
    bob.succeed(json!({ "type": "change_principal", "principal": "alice", "trusted": true }));
    machine.untrusted("by-root");
    eventually("a check has failed", || machine.log().contains("cannot check who has left"));
    assert!(Web::with(&machine, &token).is_let_in());
    directory.resume();
    assert_eq!(greeting(&machine, ALICE)["trusted"], true);
}

#[test]
fn a_directory_on_another_host_is_reached_only_over_tls_with_a_known_certificate() {
    let Some(directory) = Directory::start() else { return };
    let trusting = |name: &str| format!("ca_file = {:?}", directory.path().join(name));
    for url in ["ldap://10.0.0.1", "ldaps://10.0.0.1"] {
        assert_eq!(
            greeting(&directory.machine_at(url, &trusting("server.pem")), ALICE)["name"],
            "First alice"
        );
        assert_error(
            &greeting(&directory.machine_at(url, &trusting("other.pem")), ALICE),
            "certificate",
        );
    }
    assert_error(&greeting(&directory.machine_at("ldap://10.0.0.1", ""), ALICE), "certificate");
}
