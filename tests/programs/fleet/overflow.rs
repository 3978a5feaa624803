//! Overflowing to a real SeaweedFS, on the loopback of a network that is the test's own.

use std::fs::{self, File};
use std::process::Command;

use shippy_unit::BlobId;

use crate::harness::http::Client;
use crate::harness::network::{Running, leave_the_machines};
use crate::harness::unit::Unit;
use crate::harness::{TestBox, eventually, has_tool, is_root};

const BUCKET: &str = "http://127.0.0.1:8333/cache";
const CONFIG: &str = "
    exec.local = false
    limits.store_bytes = '2 MiB'
    [overflow]
    endpoint = 'http://127.0.0.1:8333'
    bucket = 'cache'
    prefix = 'blobs/'
    credentials_file = 'credentials.toml'";

/// A signed request. `None` if it fails.
fn s3(arguments: &[&str]) -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args(["-sfm5", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "box:the-secret"]);
    let output = curl
        .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(arguments)
        .output()
        .unwrap();
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

fn start_storage(test_box: &TestBox) -> Running {
    let (folder, identities) = (test_box.scratch("weed"), test_box.scratch("identities.json"));
    let credentials = serde_json::json!([{ "accessKey": "box", "secretKey": "the-secret" }]);
    let identity =
        serde_json::json!({ "name": "box", "credentials": credentials, "actions": ["Admin"] });
    fs::write(&identities, serde_json::json!({ "identities": [identity] }).to_string()).unwrap();
    fs::create_dir_all(&folder).unwrap();
    let mut weed = Command::new("weed");
    weed.args(["server", "-s3", "-ip=127.0.0.1", "-master.volumeSizeLimitMB=64", "-dir=."]);
    weed.arg("-s3.config").arg(identities).current_dir(&folder).env("TMPDIR", &folder);
    let log = File::create(folder.join("log")).unwrap();
    let storage = Running(weed.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
    eventually("the bucket takes objects", || {
        s3(&["-XPUT", BUCKET]);
        s3(&["-XPUT", "-dready", &format!("{BUCKET}/ready")]).is_some()
    });
    storage
}

fn content(number: usize) -> String {
    format!("{number:04}").repeat(50_000)
}

fn public(number: usize) -> Unit {
    Unit::script(&format!("unit{number}"), "").makes("file", content(number))
}

fn digest(number: usize) -> BlobId {
    BlobId::of_bytes(content(number).as_bytes())
}

#[test]
fn public_blobs_overflow_and_come_back_checked_and_an_outage_costs_only_misses() {
    if !is_root() || !["ip", "curl", "weed"].into_iter().all(has_tool) {
        return;
    }
    leave_the_machines();
    let mut test_box = TestBox::stopped();
    let storage = start_storage(&test_box);
    let credentials = "access_key_id = 'box'\r\nsecret_access_key = 'the-secret'\r\n";
    fs::write(test_box.scratch("credentials.toml"), credentials).unwrap();
    test_box.configure(CONFIG);
    // Plain HTTP must need no certificates.
    test_box.start_by(test_box.command_after("mount -t tmpfs none /etc/ssl"));
    let main = Client::new(&test_box, &test_box.trusted("main"));
    let [alice, bob] =
        ["alice", "bob"].map(|name| Client::new(&test_box, &test_box.untrusted(name)));
    let is_stored = |number| {
        s3(&[&format!("{BUCKET}?list-type=2")])
            .unwrap()
            .contains(&format!("blobs/{}", digest(number)))
    };
    let is_on_disk =
        |number| test_box.dir().join(format!("store/blobs/{}", digest(number))).exists();

    public(100).send(&alice);
    for number in 0..24 {
        alice.upload(content(101).as_bytes());
        public(number).send(&main);
        eventually("it has been sent", || {
            number < 3 || test_box.status()["overflow"]["bytes"] == 200_000 * (number + 1)
        });
    }
    assert!(!is_stored(100) && !is_stored(101) && is_on_disk(100) && is_on_disk(101));
    assert!((0..14).all(|number| is_stored(number) && !is_on_disk(number)));
    assert_eq!(test_box.ctl_json(&["check"])["damaged"], 0);
    bob.download(digest(0)).refusal(404);
    let comes = |number| {
        bob.fetch(public(number).key()).is_some()
            && bob.download(digest(number)).body == content(number).as_bytes()
    };
    eventually("it comes back", || comes(0));

    // Objects are compressed, and one that an earlier release stored raw is read too.
    let (object, raw) =
        (|number| format!("{BUCKET}/blobs/{}", digest(number)), test_box.scratch("raw"));
    assert!(s3(&[&object(5)]).unwrap().len() < 1000);
    fs::write(&raw, content(5)).unwrap();
    s3(&["-T", raw.to_str().unwrap(), &object(5)]).unwrap();
    eventually("it comes back", || comes(5));

    // One is changed, one is longer and one is gone. Each is missed, and can be published again.
    let longer = test_box.scratch("longer");
    fs::write(&longer, content(2) + &content(2)).unwrap();
    s3(&["-XPUT", "-dforged", &object(1)]).unwrap();
    s3(&["-T", longer.to_str().unwrap(), &object(2)]).unwrap();
    s3(&["-XDELETE", &object(3)]).unwrap();
    for number in 1..4 {
        bob.fetch(public(number).key()).unwrap();
        bob.download(digest(number)).refusal(404);
        eventually("its result has gone", || bob.fetch(public(number).key()).is_none());
        public(number).send(&main);
        assert!(comes(number));
    }

    drop(storage);
    bob.fetch(public(4).key()).unwrap();
    bob.download(digest(4)).refusal(404);
    eventually("it warns", || test_box.status()["overflow"]["trouble"].is_string());
    assert!(
        comes(3)
            && test_box.log().contains("object storage fails")
            && !test_box.log().contains("the-secret")
    );
    let _storage = start_storage(&test_box);
    eventually("it comes back", || comes(4));

    test_box.ctl(&["result", "withdraw", "--all"]);
    test_box.ctl(&["principal", "remove", "main"]);
    eventually("the bucket is empty", || {
        !s3(&[&format!("{BUCKET}?list-type=2")])
            .unwrap()
            .replace("blobs/shippy-marker", "")
            .contains("blobs/")
    });
    assert_eq!(test_box.status()["overflow"]["only_there_bytes"], 0);
}
