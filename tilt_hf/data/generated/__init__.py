"""The languages and the NILM tasks as `datasets` configs and builders."""
