"""What passes between the parties and the appliance, apart from requests and reports."""
