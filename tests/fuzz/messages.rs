//! Whatever strict I-JSON takes, serde_json takes too, and a message that is taken can be sent on.

#![no_main]

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use shippy_api::{http, work};
use shippy_ipc::{broker, control, store, store_admin};
use shippy_wire::ijson;

fn survives_a_round_trip<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    let Ok(message) = ijson::from_slice::<T>(bytes) else { return };
    let written = ijson::to_vec(&message).unwrap();
    assert_eq!(ijson::to_vec(&ijson::from_slice::<T>(&written).unwrap()).unwrap(), written);
}

fn has_a_noncharacter(value: &Value) -> bool {
    value.to_string().contains(ijson::is_noncharacter)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if ijson::validate(bytes).is_ok() {
        assert!(!has_a_noncharacter(&serde_json::from_slice(bytes).unwrap()));
        survives_a_round_trip::<control::Request>(bytes);
        survives_a_round_trip::<broker::Request>(bytes);
        survives_a_round_trip::<store::Request>(bytes);
        survives_a_round_trip::<store_admin::Request>(bytes);
        survives_a_round_trip::<http::Candidates>(bytes);
        survives_a_round_trip::<http::KeepPlan>(bytes);
        survives_a_round_trip::<work::FinishRequest>(bytes);
    }
});
