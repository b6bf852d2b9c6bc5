"""What a job did, as a typed record and as documents."""
